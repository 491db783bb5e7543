//! What every launcher's protocol offers.

use ferrofab::Result;

/// The launcher's table of names and values, which all ranks of a job share.
pub trait Store: Send + Sync {
    fn rank(&self) -> u32;

    fn size(&self) -> u32;

    /// Other ranks can get it after the next barrier. No two ranks put the same name.
    fn put(&mut self, name: &str, value: &str) -> Result<()>;

    fn barrier(&mut self) -> Result<()>;

    /// What `rank` has put.
    fn get(&mut self, rank: u32, name: &str) -> Result<String>;

    /// Tells the launcher that this rank has ended in good order.
    fn finalize(&mut self) -> Result<()>;
}
