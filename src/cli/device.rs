//! The flags that name a device, and the commands that run on one.

use std::path::PathBuf;
use std::process::Stdio;

use super::interrupts::Interrupts;
use super::output::Destination;
use super::record;
use crate::error::{Context, Error, Result};
use crate::remote::{self, Agent, Device, Placement};

#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "Device", group = clap::ArgGroup::new("a_device").multiple(true))]
pub struct DeviceFlags {
    /// Do it on the Android device that adb sees, or that ANDROID_SERIAL names
    #[arg(long, group = "a_device")]
    adb: bool,
    /// Do it on this adb device. `record` takes several
    #[arg(short, long, group = "a_device")]
    serial: Vec<String>,
    /// Do it on this ssh destination, such as root@board or ssh://board:2222. `record` takes several
    #[arg(long, value_name = "HOST", group = "a_device")]
    ssh: Vec<String>,
    /// The agent to run there [default: the installed one for the device's processor]
    #[arg(long, value_name = "FILE", requires = "a_device")]
    agent: Option<PathBuf>,
    /// The device's folder for the agent and its recordings [default: /data/local/tmp/coretap-UID or ~/.coretap]
    #[arg(long, value_name = "DIR", requires = "a_device")]
    device_dir: Option<String>,
}

impl DeviceFlags {
    pub fn names_a_device(&self) -> bool {
        self.names_adb() || !self.ssh.is_empty()
    }

    fn names_adb(&self) -> bool {
        self.adb || !self.serial.is_empty()
    }

    fn devices(&self) -> Result<Vec<Device>> {
        let mut devices = if self.names_adb() { remote::choose_adb(&self.serial)? } else { Vec::new() };
        devices.extend(self.ssh.iter().cloned().map(Device::ssh));
        match devices.iter().enumerate().find(|(at, device)| devices[..*at].contains(device)) {
            Some((_, device)) => Err(Error::usage(format!("{device} is named twice"))),
            None => Ok(devices),
        }
    }

    /// The one device that is named.
    pub fn device(&self) -> Result<Device> {
        let only = <[Device; 1]>::try_from(self.devices()?);
        only.map(|[device]| device).map_err(|_| Error::usage("only `record` takes several devices: name one"))
    }

    /// The agent on the one device that is named, pushed if need be.
    pub fn agent(&self) -> Result<Agent> {
        Agent::install(&self.device()?, &self.placement())
    }

    fn placement(&self) -> Placement {
        Placement { agent: self.agent.clone(), folder: self.device_dir.clone() }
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
pub fn run_agent(device: &DeviceFlags, arguments: &[String]) -> Result<u8> {
    let agent = device.agent()?;
    let status = agent.command(arguments).stdin(Stdio::null()).status().context("cannot run the agent")?;
    match status.code() {
        Some(code @ 0..255) => Ok(code as u8),
        _ => Err(Error::failed(format!("the link to {} was lost", agent.device))),
    }
}

/// The host's further commands: `pull` and `stop`.
#[derive(clap::Subcommand, Debug)]
pub enum Command {}

pub fn run(command: &Command) -> Result<u8> {
    match *command {}
}
