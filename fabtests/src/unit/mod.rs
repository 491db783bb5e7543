//! Cases that each try one kind of object.

cases! { __unit;
}
