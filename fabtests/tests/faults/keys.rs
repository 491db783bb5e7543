//! Job keys that a launcher puts in the environment.

use ferrofab::ErrorKind;

use crate::host::Host;
use crate::peers::{Echo, first_send};

pub fn from_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "open sesame\r\n").unwrap();
    for variable in [("job_key", "open sesame"), ("job_key_file", file.path().to_str().unwrap())] {
        let echo = Echo::start(&[variable]);
        let refused = Err(ErrorKind::Unauthorised);
        for (key, outcome) in [("", refused), ("open barley", refused), ("open sesame", Ok(()))] {
            let host = Host::open(&[("job_key", key)]);
            let sent =
                first_send(&host, &host.endpoint(), &echo).inspect_err(|fault| echo.assert_named_by(*fault));
            assert_eq!(sent.map_err(|fault| fault.kind()), outcome, "{key:?} against {variable:?}");
        }
    }
}
