//! Weights by value, in bounded memory.

/// Exact until it holds more than `STEPS` different values. From then on it keeps fewer significant digits.
#[derive(Clone, Debug, Default)]
pub struct Histogram<const STEPS: usize> {
    /// Value and weight, ascending.
    steps: Vec<(u64, u64)>,
    digits: Option<u32>,
}

impl<const STEPS: usize> Histogram<STEPS> {
    pub fn add(&mut self, value: u64, weight: u64) {
        let value = self.digits.map_or(value, |digits| rounded(value, digits));
        match self.steps.binary_search_by_key(&value, |step| step.0) {
            Ok(found) => self.steps[found].1 = self.steps[found].1.saturating_add(weight),
            Err(place) => self.steps.insert(place, (value, weight)),
        }
        if self.steps.len() > STEPS && self.digits != Some(1) {
            self.coarsen(self.digits.map_or(4, |digits| digits - 1));
        }
    }

    fn coarsen(&mut self, digits: u32) {
        self.digits = Some(digits);
        for (value, weight) in std::mem::take(&mut self.steps) {
            self.add(value, weight);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        if let Some(digits) = other.digits.filter(|&theirs| self.digits.is_none_or(|ours| theirs < ours)) {
            self.coarsen(digits);
        }
        for &(value, weight) in &other.steps {
            self.add(value, weight);
        }
    }

    pub fn steps(&self) -> &[(u64, u64)] {
        &self.steps
    }

    /// The least value with `percent` of the weight at or below it.
    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let whole: u128 = self.steps.iter().map(|step| u128::from(step.1)).sum();
        let mut so_far = 0;
        let reaches = |step: &&(u64, u64)| {
            so_far += u128::from(step.1);
            so_far * 100 >= whole * u128::from(percent)
        };
        self.steps.iter().find(reaches).map(|step| step.0)
    }
}

fn rounded(value: u64, digits: u32) -> u64 {
    let unit = 10u64.pow((value.max(1).ilog10() + 1).saturating_sub(digits));
    value.saturating_add(unit / 2) / unit * unit
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_values_lose_digits_and_no_weight() {
        let mut histogram = Histogram::<4096>::default();
        (1..=100_000).for_each(|value| histogram.add(value * 37, 1));
        assert!(histogram.steps().len() <= 4096);
        assert_eq!(histogram.steps().iter().map(|step| step.1).sum::<u64>(), 100_000);
        assert_eq!((histogram.percentile(50), histogram.percentile(95)), (Some(1_850_000), Some(3_520_000)));
    }
}
