//! `verify`

use crate::error::{Error, Result};

pub const EXAMPLES: &str = "";

#[derive(clap::Args, Debug)]
pub struct Args {}

pub fn run(_args: &Args) -> Result<u8> {
    Err(Error::failed("not available yet"))
}
