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
    use super::*;

    fabtest::conformance!(host(|_| ()));
}

mod one_sided {
    use super::*;

    fabtest::conformance!(host(|conditions| {
        // SAFETY: a case touches a window's bytes only between its peer's operations, and forges no device key.
        *conditions = unsafe { conditions.clone().with_devices() };
        conditions.hold_back = 0;
        conditions.max_delay = Duration::ZERO;
    }));
}
