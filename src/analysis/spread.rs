//! How much a figure differs from run to run.

/// Welford's running mean and variance.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spread {
    pub runs: u32,
    pub mean: f64,
    squares: f64,
}

impl Spread {
    pub fn add(&mut self, value: f64) {
        self.runs += 1;
        let off = value - self.mean;
        self.mean += off / f64::from(self.runs);
        self.squares += off * (value - self.mean);
    }

    fn variance_of_mean(&self) -> f64 {
        self.squares / f64::from(self.runs.max(2) - 1) / f64::from(self.runs)
    }

    /// The standard error as a percentage of the mean, which is what perf stat prints.
    pub fn relative_error_pct(&self) -> f64 {
        if self.mean == 0.0 { 0.0 } else { 100.0 * self.variance_of_mean().sqrt() / self.mean.abs() }
    }

    /// Half the width of the 95% confidence interval for the difference of two means, by Welch's method.
    pub fn margin_of_difference(&self, other: &Spread) -> f64 {
        let variance = self.variance_of_mean() + other.variance_of_mean();
        if variance == 0.0 {
            return 0.0;
        }
        let part = |side: &Spread| side.variance_of_mean().powi(2) / f64::from(side.runs - 1);
        students_t(variance.powi(2) / (part(self) + part(other))) * variance.sqrt()
    }
}

/// The 97.5th percentile of Student's t. Fractions of a degree of freedom are dropped, which widens an interval.
fn students_t(freedom: f64) -> f64 {
    const FEW: [f64; 9] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262];
    let freedom = (freedom + 1e-9).floor().max(1.0);
    // Beyond the table, the Cornish-Fisher series is right to three decimals.
    let series = 1.959_964 + 2.3723 / freedom + 2.8225 / freedom.powi(2) + 2.5558 / freedom.powi(3);
    FEW.get(freedom as usize - 1).copied().unwrap_or(series)
}

#[cfg(test)]
mod tests {
    #[test]
    fn students_t_matches_the_printed_tables() {
        for (freedom, printed) in [(1.0, 12.706), (10.0, 2.228), (30.0, 2.042), (120.0, 1.980)] {
            assert!((super::students_t(freedom) - printed).abs() < 1e-3, "{freedom}");
        }
    }
}
