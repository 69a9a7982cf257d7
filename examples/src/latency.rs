//! Timing many runs of one operation.

use std::fmt;
use std::time::{Duration, Instant};

/// How long each run took. It prints as the median and the 99th percentile.
#[derive(Debug, Default)]
pub struct Latencies(Vec<Duration>);

impl Latencies {
    /// Runs and times `operation`.
    pub fn time<T>(&mut self, operation: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = operation();
        self.0.push(start.elapsed());
        result
    }
}

impl fmt::Display for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut sorted = self.0.clone();
        sorted.sort();
        let micros = |percent: usize| {
            sorted.get(sorted.len() * percent / 100).map_or(0.0, |time| time.as_secs_f64() * 1e6)
        };
        write!(f, "median {:8.2} µs   p99 {:8.2} µs", micros(50), micros(99))
    }
}
