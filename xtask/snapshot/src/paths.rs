//! Shortens the paths in a signature.
//!
//! rustdoc names another crate's type by the private module that defines it. That is long, and would make
//! moving a type between two files look like a break.

/// `signature`, from the crate `own`, with each path cut down to what tells it apart.
pub fn shorten(signature: &str, own: &str) -> String {
    let in_path = |letter: char| letter.is_alphanumeric() || letter == '_' || letter == ':';
    let mut short = String::new();
    for piece in signature.split_inclusive(|letter| !in_path(letter)) {
        let (path, rest) = piece.split_at(piece.trim_end_matches(|letter| !in_path(letter)).len());
        short += &match path.split("::").collect::<Vec<_>>()[..] {
            [first, ref rest @ ..] if first == own && !rest.is_empty() => rest.join("::"),
            // Each of these names means several types.
            ["std" | "core" | "alloc", module, .., name @ ("Error" | "ErrorKind" | "Result")]
                if module != "result" =>
            {
                format!("{module}::{name}")
            }
            ["std" | "core" | "alloc", .., name] => name.into(),
            [first, _, .., name] if first.starts_with(char::is_lowercase) => format!("{first}::{name}"),
            _ => path.into(),
        };
        short += rest;
    }
    short
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_tells_types_apart_is_kept() {
        let long = "fn own::aio::f(&own_core::traits::queue::Queue, T::Item) \
                    -> core::result::Result<alloc::vec::Vec<u8>, std::io::error::Error> where T: core::marker::Send";
        let short = "fn aio::f(&own_core::Queue, T::Item) -> Result<Vec<u8>, io::Error> where T: Send";
        assert_eq!(shorten(long, "own"), short);
    }
}
