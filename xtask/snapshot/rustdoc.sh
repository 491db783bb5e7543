#!/bin/sh
# rustdoc with its JSON output allowed. Build scripts watch this variable, so giving it to cargo would rebuild
# every dependency, and again at the next ordinary build.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
