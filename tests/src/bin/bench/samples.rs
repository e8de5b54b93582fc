//! Timings by name, and their medians.

use std::collections::BTreeMap;
use std::fmt;

#[derive(Default)]
pub struct Samples(BTreeMap<String, Vec<f64>>);

/// A median, between its quartiles.
#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    quartiles: [f64; 2],
}

impl Samples {
    /// Takes lines of `NAME NUMBER`, and divides each number by 1,000.
    pub fn parse(lines: &str) -> Self {
        let mut samples = Self::default();
        for (name, number) in lines.lines().map(|line| line.split_once(' ').unwrap()) {
            samples.push(name, number.parse::<f64>().unwrap() / 1000.0);
        }
        samples
    }

    pub fn push(&mut self, name: &str, value: f64) {
        self.0.entry(name.to_owned()).or_default().push(value);
    }

    pub fn of(&self, name: &str) -> Spread {
        Spread::of(self.0[name].clone())
    }

    /// What `name` took more than `baseline` did in the same round.
    pub fn added(&self, name: &str, baseline: &str) -> Spread {
        Spread::of(
            self.0[name]
                .iter()
                .zip(&self.0[baseline])
                .map(|(with, without)| with - without)
                .collect(),
        )
    }
}

impl Spread {
    fn of(mut values: Vec<f64>) -> Self {
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Self { median: values[last / 2], quartiles: [values[last / 4], values[last - last / 4]] }
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([low, high], digits) = (self.quartiles, f.precision().unwrap_or(0));
        write!(f, "{:.digits$} ({low:.digits$} to {high:.digits$})", self.median)
    }
}
