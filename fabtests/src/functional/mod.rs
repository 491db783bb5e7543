//! Cases in which the two sides exchange data.

mod basic;

use ferrofab_core::Capabilities as Can;

use crate::Case;

cases! { __functional;
    /// A message of each size crosses a connection, each way.
    msg: Case::new(basic::each_way).msg().needs(Can::MSG);
    /// A message of each size crosses between two RDM endpoints, each way.
    rdm: Case::new(basic::each_way).rdm().needs(Can::MSG);
}
