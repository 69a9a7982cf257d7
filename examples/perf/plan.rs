//! What to measure.

use std::fmt;

use verbs_core::Operation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Test {
    pub name: &'static str,
    pub operation: Operation,
    pub is_latency: bool,
}

impl Test {
    const ALL: [Self; 6] = [
        Self { name: "send-lat", operation: Operation::Send, is_latency: true },
        Self { name: "write-lat", operation: Operation::Write, is_latency: true },
        Self { name: "read-lat", operation: Operation::Read, is_latency: true },
        Self { name: "send-bw", operation: Operation::Send, is_latency: false },
        Self { name: "write-bw", operation: Operation::Write, is_latency: false },
        Self { name: "read-bw", operation: Operation::Read, is_latency: false },
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|test| test.name == name)
    }
}

/// The command line's settings, which both ends must share.
pub struct Plan {
    pub tests: Vec<Test>,
    pub size: Option<usize>,
    pub all_sizes: bool,
    pub iterations: Option<u64>,
    pub depth: u32,
    pub cq_mod: u64,
    pub inline: u32,
}

/// One test at one size.
#[derive(Clone, Copy)]
pub struct Case {
    pub test: Test,
    pub size: usize,
    pub iterations: u64,
    /// The most sends, writes or reads in flight.
    pub depth: u32,
    pub cq_mod: u64,
    pub inline: u32,
}

impl Default for Plan {
    fn default() -> Self {
        let (size, iterations) = (None, None);
        Self {
            tests: Vec::new(),
            size,
            all_sizes: false,
            iterations,
            depth: 128,
            cq_mod: 1,
            inline: 0,
        }
    }
}

impl Plan {
    pub fn tests(&self) -> Vec<Test> {
        if self.tests.is_empty() { Test::ALL.into() } else { self.tests.clone() }
    }

    pub fn cases(&self, test: Test) -> impl Iterator<Item = Case> {
        // In a latency test, a request's completion may come after the answer to it.
        let (size, iterations, depth, cq_mod) = match test.is_latency {
            true => (2, 1000, 2, 1),
            false => (1 << 16, 5000, self.depth, self.cq_mod),
        };
        let sizes = match self.all_sizes {
            true => (1..=23).map(|power| 1 << power).collect(),
            false => vec![self.size.unwrap_or(size)],
        };
        let (iterations, inline) = (self.iterations.unwrap_or(iterations), self.inline);
        sizes.into_iter().map(move |size| Case { test, size, iterations, depth, cq_mod, inline })
    }
}

impl Case {
    /// A sender of a stream of messages may be this far ahead of the receiver's last word.
    pub fn recv_depth(&self) -> u32 {
        if self.test.operation == Operation::Send { 2 * self.depth } else { 1 }
    }

    /// Room for every request, and for a fabric's own records.
    pub fn capacity(&self) -> u32 {
        self.depth + self.recv_depth() + 4
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tests().iter().try_for_each(|test| write!(f, "{} ", test.name))?;
        self.size.iter().try_for_each(|size| write!(f, "--size {size} "))?;
        self.iterations.iter().try_for_each(|count| write!(f, "--iters {count} "))?;
        write!(f, "{}--depth {}", if self.all_sizes { "--all " } else { "" }, self.depth)
    }
}
