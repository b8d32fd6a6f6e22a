//! The flags that name a device, and the commands that run on one.

use super::interrupts::Interrupts;
use super::output::Destination;
use super::record;
use crate::error::{Error, Result};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct DeviceFlags {}

impl DeviceFlags {
    pub fn names_a_device(&self) -> bool {
        false
    }
}

/// Records on the device that `device` names, or else on this machine. Gives the exit status.
pub fn record(
    args: &record::Args,
    _device: &DeviceFlags,
    destination: Destination,
    interrupts: &Interrupts,
) -> Result<u8> {
    record::run(args, destination, interrupts)
}

/// Runs one of the agent's commands on the device, passing on its output and exit status.
pub fn run_agent(_device: &DeviceFlags, _arguments: &[String]) -> Result<u8> {
    Err(Error::failed("not available yet"))
}

/// The host's further commands: `pull` and `stop`.
#[derive(clap::Subcommand, Debug)]
pub enum Command {}

pub fn run(command: &Command) -> Result<u8> {
    match *command {}
}
