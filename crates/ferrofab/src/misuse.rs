//! Programs that must not compile. Each has a twin that does, made of the same statements, so that none
//! fails for a slip of its own.

/// `first` then `second` must fail with `code`, where the two statements after `unlike` compile.
macro_rules! refused {
    ($name:ident, $code:literal: $first:literal, $second:literal, unlike $twin_first:literal, $twin_second:literal) => {
        #[doc = program!("no_run", $twin_first, $twin_second)]
        #[doc = program!(concat!("compile_fail,", $code), $first, $second)]
        struct $name;
    };
    ($name:ident, $code:literal: $touch:literal after $handover:literal) => {
        refused!($name, $code: $handover, $touch, unlike $touch, $handover);
    };
    ($name:ident, $code:literal: $use:literal after $bad:literal but not $good:literal) => {
        refused!($name, $code: $bad, $use, unlike $good, $use);
    };
}

macro_rules! program {
    ($mode:expr, $first:literal, $second:literal) => {
        concat!(
            "```",
            $mode,
            "\n",
            "use ferrofab::*;\n",
            "fn program(domain: &dyn Domain, endpoint: &dyn Endpoint, mut buffer: Buffer) -> Result<()> {\n",
            "let (to, any) = (SendOptions::new(), RecvOptions::new());\n",
            "let writable = WindowConfig::new(Access::WRITE);\n",
            $first,
            "\n",
            $second,
            "\n",
            "Ok(()) }\n",
            "```",
        )
    };
}

refused!(WritingWhatIsBeingSent, "E0382": "buffer[0] = 1;" after "endpoint.send(buffer.into(), &to)?;");
refused!(ReadingWhatIsBeingReceived, "E0382": "let byte = buffer[0];" after "endpoint.recv(buffer.into(), &any)?;");
refused!(
    KeepingASliceOfWhatIsPosted, "E0505": "endpoint.recv(buffer.into(), &any)?; let byte = bytes[0];"
    after "let bytes = &buffer[..];" but not "let bytes = buffer.to_vec();"
);
refused!(
    PostingBorrowedBytes, "E0277": "endpoint.recv(bytes.into(), &any)?;"
    after "let bytes = &mut buffer[..];" but not "let bytes = buffer.to_vec();"
);
refused!(
    WritingASharedBuffer, "E0594": "bytes[0] = 1;"
    after "let mut bytes = buffer.freeze();" but not "let mut bytes = buffer;"
);
refused!(
    RawMemoryInSafeCode, "E0133": "endpoint.recv(memory, &any)?;"
    after "let memory = Memory::raw(buffer.as_mut_ptr(), 1, None);"
    but not "let memory = unsafe { Memory::raw(buffer.as_mut_ptr(), 1, None) };"
);

refused!(ReadingWhatAWindowHolds, "E0382": "let byte = buffer[0];" after "domain.window(buffer.into(), &writable)?;");
refused!(
    IndexingAWindow, "E0608": "let bytes: &[u8] = &holder[..];"
    after "let holder = domain.window(buffer.into(), &writable)?;"
    but not "let holder = domain.window(buffer.into(), &writable)?.close()?.into_buffer().unwrap();"
);
refused!(
    BorrowingAWindow, "E0599": "let bytes = holder.as_slice();"
    after "let holder = domain.window(buffer.into(), &writable)?;"
    but not "let holder = domain.window(buffer.into(), &writable)?.close()?;"
);

refused!(
    MakingUpARegistration, "E0133": "drop(made);"
    after "let made = ferrofab::Registration::new(1, 2, 3, || true);"
    but not "let made = ferrofab::Registration::default();"
);
refused!(
    MakingUpAPool, "E0133": "drop(made);"
    after "let made = ferrofab::Pool::new(8, 1, |_, _| Ok(Default::default()))?;"
    but not "let made = domain.pool(8, 1)?;"
);
