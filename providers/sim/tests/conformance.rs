//! The conformance suite, whose two sides are threads, and so need a clock that follows real time.

use std::time::Duration;

use ferrofab_sim::{Conditions, Host, Network};

fn host(change: impl FnOnce(&mut Conditions)) -> Host {
    let mut conditions = Conditions::default();
    conditions.real_time = true;
    change(&mut conditions);
    Network::with(1, conditions).host()
}

mod streams {
    fabtest::conformance!(super::host(|_| ()));
}

mod one_sided {
    fabtest::conformance!(super::host(|conditions| {
        (conditions.one_sided, conditions.hold_back) = (true, 0);
        conditions.max_delay = super::Duration::ZERO;
    }));
}
