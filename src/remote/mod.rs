//! Runs the agent on a device, through the user's own adb or ssh.

mod adb;
mod builds;
mod device;
mod install;

pub use adb::choose as choose_adb;
pub use device::{Device, quote};
pub use install::{Agent, Placement};
