//! `fabtest info`: what each provider offers here, or why it offers nothing.

use std::io::{self, Write};
use std::sync::Arc;

use ferrofab_core::settings::{self, Setting, Settings, UnknownVariable};
use ferrofab_core::{Capabilities, ErrorKind, Hints, Info, Provider};
use serde_json::{Map, Value, json};

use super::args::Args;
use super::{Status, Stop, plan};
use crate::Target;
use crate::harness::failure::printable;

pub fn show(args: &Args, providers: &[Arc<dyn Provider>]) -> Result<Status, Stop> {
    let mut hints = args.hints();
    hints.source = args.source.clone();
    hints.endpoint_type = args.endpoint;
    let unknown = ferrofab::unknown_variables(providers);
    let providers = plan::choose(providers, &hints)?;
    let ask = |provider: &Arc<dyn Provider>| match args.markdown {
        // What a local run uses is the same on every host.
        true => Target::local(Arc::clone(provider), hints.clone()).hints.ask(&**provider),
        // A provider that discovery uses only on request answers here too.
        false if hints.provider.is_none() => hints.clone().provider(provider.name()).ask(&**provider),
        false => hints.ask(&**provider),
    };
    let answers: Vec<_> = providers.iter().map(ask).collect();

    let out = &mut io::stdout().lock();
    if args.markdown {
        let best: Vec<_> = answers.iter().flatten().filter_map(|offers| offers.first()).collect();
        markdown(out, &best)?;
    } else {
        for (provider, answer) in providers.iter().zip(&answers) {
            if args.json {
                json(out, &**provider, answer, &hints, &unknown)
            } else {
                describe(out, &**provider, answer, &hints)
            }?;
        }
        if !args.json {
            list_settings(out, &providers, &hints.settings)?;
            unknown.iter().try_for_each(|unknown| writeln!(out, "  {unknown}"))?;
        }
    }
    match answers.iter().filter_map(|it| it.as_ref().err()).find(|it| it.kind() == ErrorKind::InvalidArgument)
    {
        Some(error) => Err(Stop::usage(error.message())),
        None => Ok(if answers.iter().any(Result::is_ok) { Status::Passed } else { Status::Unsupported }),
    }
}

type Answer = ferrofab_core::Result<Vec<Info>>;

fn limits(info: &Info) -> [(&'static str, usize); 9] {
    let it = &info.attributes;
    [
        ("max_message", it.max_message),
        ("max_datagram", it.max_datagram),
        ("max_inject", it.max_inject),
        ("max_eager", it.max_eager),
        ("max_atomic", it.max_atomic),
        ("max_parts", it.max_parts),
        ("max_private_data", it.max_private_data),
        ("transmit_depth", it.transmit_depth),
        ("receive_depth", it.receive_depth),
    ]
}

/// A number as `-S` and the settings take it.
fn short(number: usize) -> String {
    if number >= isize::MAX as usize {
        return "no limit".into();
    }
    let power = if number == 0 { 0 } else { (number.trailing_zeros() / 10).min(4) };
    format!("{}{}", number >> (10 * power), ["", "k", "M", "G", "T"][power as usize])
}

fn endpoint_types(info: &Info) -> Vec<String> {
    info.endpoint_types.iter().map(ToString::to_string).collect()
}

fn capabilities(info: &Info) -> Vec<&'static str> {
    info.capabilities.iter_names().map(|(name, _)| name).collect()
}

fn describe(out: &mut impl Write, provider: &dyn Provider, answer: &Answer, hints: &Hints) -> io::Result<()> {
    let offers = match answer {
        Ok(offers) => offers,
        Err(error) => {
            return writeln!(out, "{}: unusable: {}\n", provider.name(), printable(error.message()));
        }
    };
    writeln!(out, "{}: usable", provider.name())?;
    for note in provider.notes(hints) {
        writeln!(out, "  note: {}", printable(&note))?;
    }
    let alike = |one: &Info, other: &Info| {
        (&one.provider, one.capabilities, &one.attributes)
            == (&other.provider, other.capabilities, &other.attributes)
    };
    for group in offers.chunk_by(alike) {
        if group[0].provider != provider.name() {
            writeln!(out, "  as {}", printable(&group[0].provider))?;
        }
        for info in group {
            let address = info.address.socket().map_or(info.address.to_string(), |it| it.ip().to_string());
            writeln!(
                out,
                "  device {} at {address}, fabric {}",
                printable(&info.device),
                printable(&info.fabric)
            )?;
        }
        let limits = limits(&group[0]).map(|(name, value)| format!("{name} {}", short(value)));
        writeln!(out, "    endpoints:    {}", endpoint_types(&group[0]).join(" "))?;
        let rows: Vec<_> = capabilities(&group[0]).chunks(8).map(|row| row.join(" ")).collect();
        writeln!(out, "    capabilities: {}", rows.join("\n                  "))?;
        let rows: Vec<_> = limits.chunks(4).map(|row| row.join(", ")).collect();
        writeln!(out, "    limits:       {}", rows.join(",\n                  "))?;
    }
    writeln!(out)
}

/// The value in force, unless it is a secret: this output gets pasted into bug reports.
fn value(settings: &Settings, setting: &Setting) -> String {
    let text = settings.text(setting);
    if setting.secret && !text.is_empty() { "(hidden)".into() } else { printable(&text) }
}

fn list_settings(out: &mut impl Write, providers: &[Arc<dyn Provider>], values: &Settings) -> io::Result<()> {
    writeln!(out, "settings:")?;
    let mut seen = Vec::new();
    for setting in [&settings::PROVIDER].into_iter().chain(providers.iter().flat_map(|each| each.settings()))
    {
        if !seen.contains(&setting.name) {
            seen.push(setting.name);
            let value = value(values, setting);
            let changed = if value == setting.default { "" } else { "  (from the environment)" };
            writeln!(out, "  {}={value}{changed}\n      {}", setting.variable(), setting.help)?;
        }
    }
    Ok(())
}

fn json(
    out: &mut impl Write,
    provider: &dyn Provider,
    answer: &Answer,
    hints: &Hints,
    unknown: &[UnknownVariable],
) -> io::Result<()> {
    let offer = |info: &Info| {
        json!({
            "device": info.device,
            "fabric": info.fabric,
            "address": info.address.to_string(),
            "endpoints": endpoint_types(info),
            "capabilities": capabilities(info),
            "limits": Map::from_iter(limits(info).map(|(name, value)| (name.to_owned(), value.into()))),
        })
    };
    let settings =
        provider.settings().into_iter().map(|it| (it.name.to_owned(), value(&hints.settings, it).into()));
    let mut line = json!({"provider": provider.name(), "usable": answer.is_ok()});
    match answer {
        Ok(offers) => {
            line["offers"] = offers.iter().map(offer).collect();
            line["notes"] = provider.notes(hints).into();
        }
        Err(error) => line["reason"] = error.message().into(),
    }
    line["settings"] = Value::Object(settings.collect());
    line["unknown_variables"] =
        unknown.iter().map(|it| json!({"name": it.name, "nearest": it.nearest})).collect();
    writeln!(out, "{line}")
}

fn markdown(out: &mut impl Write, offers: &[&Info]) -> io::Result<()> {
    let mut row = |name: &str, cell: &dyn Fn(&Info) -> String| {
        let cells: Vec<_> = offers.iter().map(|info| cell(info)).collect();
        writeln!(out, "| {name} | {} |", cells.join(" | "))
    };
    let yes = |holds: bool| if holds { "yes" } else { "no" }.to_owned();
    row("feature", &|info| info.provider.clone())?;
    row("---", &|_| "---".into())?;
    row("endpoint types", &|info| endpoint_types(info).join(", "))?;
    for (name, capability) in Capabilities::all().iter_names() {
        row(&format!("`{name}`"), &|info| yes(info.capabilities.contains(capability)))?;
    }
    for (index, (name, _)) in offers.first().into_iter().flat_map(|info| limits(info)).enumerate() {
        row(&format!("`{name}`"), &|info| short(limits(info)[index].1))?;
    }
    row("`bad_access_breaks_link`", &|info| yes(info.attributes.bad_access_breaks_link))
}
