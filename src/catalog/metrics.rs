//! Derived metrics. One table says what each needs, and drives both counter grouping and reports.

use super::{Event, table};

#[derive(Clone, Debug)]
pub struct Metric {
    pub name: String,
    operands: Vec<Event>,
}

impl Metric {
    /// The events that the formula uses, each once.
    pub fn operands(&self) -> &[Event] {
        &self.operands
    }

    /// `NAME=EXPR`, as `parse_definitions` reads it.
    pub fn definition(&self) -> String {
        self.name.clone()
    }
}

/// The metrics that coretap knows, the most wanted first.
pub fn builtin() -> &'static [Metric] {
    static METRICS: std::sync::LazyLock<Vec<Metric>> = std::sync::LazyLock::new(|| {
        let operands = ["instructions", "cycles"].iter().filter_map(|name| table::by_name(name).cloned()).collect();
        vec![Metric { name: "ipc".to_owned(), operands }]
    });
    &METRICS
}

/// The built-in metrics that `name` stands for in an event list: one, a family, or none.
pub fn named(name: &str) -> Vec<&'static Metric> {
    builtin().iter().filter(|metric| metric.name.eq_ignore_ascii_case(name)).collect()
}

/// Reads the arguments of `--metric`: each `NAME=EXPR` or `@FILE`.
pub fn parse_definitions(arguments: &[String]) -> Result<Vec<Metric>, String> {
    if arguments.is_empty() { Ok(Vec::new()) } else { Err("--metric is not available yet".to_owned()) }
}
