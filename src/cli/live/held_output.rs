//! Keeps a command off the dashboard's terminal. What it printed follows when the dashboard closes.

#[cfg(collector)]
pub use redirected::HeldOutput;

#[cfg(collector)]
mod redirected {
    use std::fs::File;
    use std::io::{self, IsTerminal, Seek};
    use std::os::fd::{AsFd, OwnedFd};

    use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

    pub struct HeldOutput {
        held: File,
        stdout: OwnedFd,
        stderr: OwnedFd,
    }

    impl HeldOutput {
        /// A command inherits our descriptors, so it is ours that are moved.
        pub fn begin() -> io::Result<HeldOutput> {
            let (stdout, stderr) =
                (io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?);
            let output = HeldOutput { held: tempfile::tempfile()?, stdout, stderr };
            dup2_stdout(&output.held)?;
            if io::stderr().is_terminal() {
                dup2_stderr(&output.held)?;
            }
            // Keys are the dashboard's, which then reads /dev/tty.
            if io::stdin().is_terminal() {
                dup2_stdin(File::open("/dev/null")?)?;
            }
            Ok(output)
        }

        fn release(&mut self) -> io::Result<()> {
            dup2_stdout(&self.stdout)?;
            dup2_stderr(&self.stderr)?;
            self.held.rewind()?;
            io::copy(&mut self.held, &mut io::stdout()).map(drop)
        }
    }

    impl Drop for HeldOutput {
        fn drop(&mut self) {
            self.release().unwrap_or_else(|error| log::warn!("cannot show the command's output: {error}"));
        }
    }
}

/// Here a command runs on a device, and what it prints comes as the recorder's messages.
#[cfg(not(collector))]
pub struct HeldOutput;

#[cfg(not(collector))]
impl HeldOutput {
    pub fn begin() -> std::io::Result<HeldOutput> {
        Ok(HeldOutput)
    }
}
