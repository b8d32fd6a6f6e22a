//! Runs the agent on a device, through the user's own adb or ssh.
