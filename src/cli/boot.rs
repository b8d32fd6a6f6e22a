//! `boot`

use crate::error::{Error, Result};

pub const EXAMPLES: &str = "";

#[derive(clap::Args, Debug)]
pub struct Args {}

/// On this machine.
pub fn run(_args: &Args) -> Result<u8> {
    Err(Error::failed("not available yet"))
}

#[cfg(feature = "host")]
#[derive(clap::Args, Debug)]
pub struct HostArgs {}

/// On this machine or a device.
#[cfg(feature = "host")]
pub fn run_from_host(_args: &HostArgs) -> Result<u8> {
    Err(Error::failed("not available yet"))
}
