//! What a peer costs.

fn main() {}
