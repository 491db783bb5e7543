//! Programs that must not compile. Each has a twin that does, so that none fails for a slip of its own.

macro_rules! refused {
    ($name:ident, $code:literal: $bad:literal unlike $good:literal) => {
        #[doc = program!("no_run", $good)]
        #[doc = program!(concat!("compile_fail,", $code), $bad)]
        struct $name;
    };
}

macro_rules! program {
    ($mode:expr, $body:literal) => {
        concat!(
            "```",
            $mode,
            "\nuse ferrofab_services::job::*;\n",
            "fn program(world: &Group, mut row: Vec<f64>, window: Window<f64>) -> ferrofab::Result<()> {\n",
            $body,
            "\nOk(()) }\n```",
        )
    };
}

refused!(
    WritingWhatIsBeingSent, "E0502": "world.scope(|s| { s.send(&row, 0, 0)?; row[0] = 1.0; Ok(()) })?;"
    unlike "world.scope(|s| { s.send(&row, 0, 0)?; Ok(()) })?; row[0] = 1.0;"
);
refused!(
    ReadingAfterForgettingTheRequest, "E0502":
    "world.scope(|s| { std::mem::forget(s.recv(&mut row, 0, 0)?); Ok(row[0]) })?;"
    unlike "world.scope(|s| Ok(s.recv(&mut row, 0, 0)?.wait()?.0[0]))?;"
);
refused!(
    LendingWhatEndsBeforeTheScope, "E0597": "world.scope(|s| { let own = [1.0]; s.send(&own, 0, 0)?; Ok(()) })?;"
    unlike "world.scope(|s| { let own = vec![1.0]; s.send(own, 0, 0)?; Ok(()) })?;"
);
refused!(
    LendingAViewOfWhatEndsBeforeTheScope, "E0597":
    "world.scope(|s| { let own = [1.0]; s.send(Strided::new(&own, 1, 1, 1)?, 0, 0)?; Ok(()) })?;"
    unlike "let own = [1.0]; world.scope(|s| { s.send(Strided::new(&own, 1, 1, 1)?, 0, 0)?; Ok(()) })?;"
);
refused!(
    KeepingARequestPastItsScope, "E0521":
    "let mut kept = None; world.scope(|s| Ok(kept = Some(s.send(&row, 0, 0)?)))?;"
    unlike "let mut kept = None; world.scope(|s| Ok(kept = Some(s.send(&row, 0, 0)?.wait()?)))?;"
);
refused!(
    ReceivingIntoASharedBorrow, "E0277": "world.recv(&row, 0, 0)?;" unlike "world.recv(&mut row, 0, 0)?;"
);
refused!(
    GettingIntoAViewOfASharedBorrow, "E0277": "world.get(Strided::new(&row, 1, 1, 1)?, window.at(0, 0))?;"
    unlike "world.get(Strided::new(&mut row, 1, 1, 1)?, window.at(0, 0))?;"
);
refused!(
    TouchingAMatrixWhoseColumnIsOut, "E0499":
    "let [left] = Column::split(&mut row, 2, [0])?; row[1] = 1.0; world.recv(left, 0, 0)?;"
    unlike "let [left] = Column::split(&mut row, 2, [0])?; world.recv(left, 0, 0)?; row[1] = 1.0;"
);
refused!(
    ReceivingWhatNotAllBytesAre, "E0277": "world.recv(&mut [true], 0, 0)?;" unlike "world.recv(&mut [1_u8], 0, 0)?;"
);
refused!(
    PuttingAnotherType, "E0308": "world.put(&[1_u64], window.at(0, 0))?;"
    unlike "world.put(&[1_f64], window.at(0, 0))?;"
);
refused!(
    AwaitingOnBorrowedMemory, "E0308": "drop(world.broadcast_async(&mut row, 0));"
    unlike "drop(world.broadcast_async(row, 0));"
);
