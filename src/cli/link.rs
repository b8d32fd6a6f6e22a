//! The agent's end of a link to a host, and recordings that outlive it.

use crate::error::Result;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct LinkFlags {}

impl LinkFlags {
    pub fn wanted(&self) -> bool {
        false
    }
}

/// The agent's further commands.
#[derive(clap::Subcommand, Debug)]
pub enum Command {}

pub fn run(command: &Command) -> Result<u8> {
    match *command {}
}
