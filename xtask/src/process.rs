//! Running other programs, with errors that say which one failed.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};

/// A [`Command`] from a program and its arguments, of mixed types.
#[macro_export]
macro_rules! command {
    ($program:expr $(, $argument:expr)* $(,)?) => {{
        #[allow(unused_mut)]
        let mut command = ::std::process::Command::new($program);
        $(command.arg($argument);)*
        command
    }};
}

/// What [`Run::bounded`] exits with at its limit.
pub const TIMED_OUT: u8 = 124;

/// Ways to run a command that treat a non-zero exit status as an error.
pub trait Run {
    /// Runs it on our own output.
    fn run(&mut self) -> Result<()>;

    /// Returns its output. Its diagnostics appear only in an error.
    fn read(&mut self) -> Result<String>;

    /// Shows its output as it comes, and returns it too.
    fn tee(&mut self) -> Result<String>;

    /// The same command as the last arguments of `wrapper`, with no input.
    fn under(&self, wrapper: Command) -> Command;

    /// The same command, ended with all its children after `limit`, or when the thread that starts it ends.
    fn bounded(&self, limit: Duration) -> Command;

    /// The program and its arguments, quoted for a shell.
    fn line(&self) -> String;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        judge(self, status, "")
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| cannot_start(self))?;
        judge(self, output.status, &String::from_utf8_lossy(&output.stderr))?;
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn tee(&mut self) -> Result<String> {
        let mut child = self.stdout(Stdio::piped()).spawn().with_context(|| cannot_start(self))?;
        let mut text = String::new();
        for line in BufReader::new(child.stdout.take().expect("piped")).split(b'\n') {
            let start = text.len();
            text += &String::from_utf8_lossy(&line?);
            text.push('\n');
            std::io::stdout().write_all(&text.as_bytes()[start..])?;
        }
        judge(self, child.wait()?, "")?;
        Ok(text)
    }

    fn under(&self, mut wrapper: Command) -> Command {
        wrapper.arg(self.get_program()).args(self.get_args()).stdin(Stdio::null());
        for (name, value) in self.get_envs() {
            match value {
                Some(value) => wrapper.env(name, value),
                None => wrapper.env_remove(name),
            };
        }
        if let Some(folder) = self.get_current_dir() {
            wrapper.current_dir(folder);
        }
        wrapper
    }

    fn bounded(&self, limit: Duration) -> Command {
        // `timeout` leads a process group of its own, which Ctrl-C does not reach, so our death tells it.
        let seconds = limit.as_secs_f64().to_string();
        self.under(command!("setpriv", "--pdeathsig=TERM", "timeout", "--kill-after=5", seconds))
    }

    fn line(&self) -> String {
        let words: Vec<_> = [self.get_program()].into_iter().chain(self.get_args()).map(quote).collect();
        words.join(" ")
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

fn judge(command: &Command, status: ExitStatus, diagnostics: &str) -> Result<()> {
    if status.success() {
        return Ok(());
    }
    let how = if status.code() == Some(TIMED_OUT.into()) { "timed out".into() } else { status.to_string() };
    bail!("{}", format!("`{}` failed ({how})\n{diagnostics}", command.line()).trim_end())
}

/// One word, as a shell must be given it.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::Quoter::new().allow_nul(true).quote(&word).expect("only a NUL is refused").into_owned()
}

/// Finds a program on the path, or where Debian keeps the administrator's.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(program)).find(|file| file.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_names_the_command_and_its_complaint() {
        let error = command!("sh", "-c", "echo no luck >&2; exit 3").read().unwrap_err().to_string();
        assert_eq!(error, "`sh -c 'echo no luck >&2; exit 3'` failed (exit status: 3)\nno luck");
    }

    #[test]
    fn a_bounded_command_is_ended_with_its_children() {
        // The output ends only once the background child, which holds the pipe, has gone too.
        let mut command = command!("sh", "-c", "sleep 600 & wait").bounded(Duration::from_millis(50));
        assert!(command.read().unwrap_err().to_string().contains("timed out"));
    }

    #[test]
    fn a_wrapped_command_keeps_its_folder_and_environment() {
        let mut command = command!("sh", "-c", "echo $PWD $WORD");
        command.current_dir("/").env("WORD", "kept");
        assert_eq!(command.under(command!("env")).tee().unwrap(), "/ kept\n");
    }

    #[test]
    fn quoted_words_survive_a_shell() {
        let line = command!("printf", "%s|", "", "a b", "it's", "$HOME `x`", "two\nlines").line();
        assert_eq!(command!("sh", "-c", line).read().unwrap(), "|a b|it's|$HOME `x`|two\nlines|");
    }
}
