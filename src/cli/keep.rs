//! `record --ring` and `record --boot`: recordings that are kept, not streamed.

#[derive(clap::Args, Clone, Debug, Default)]
pub struct KeepFlags {}

impl KeepFlags {
    pub fn wanted(&self) -> bool {
        false
    }

    /// These flags for an agent elsewhere.
    #[cfg(feature = "host")]
    pub fn to_args(&self) -> Vec<String> {
        Vec::new()
    }
}
