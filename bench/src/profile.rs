//! Reads callgrind's output, written without name or position compression.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::Result;

const ALLOCATING_FUNCTIONS: [&str; 6] = [
    "malloc",
    "calloc",
    "realloc",
    "posix_memalign",
    "aligned_alloc",
    "memalign",
];

/// What an average request cost.
#[derive(Default)]
pub struct Profile {
    pub shows_allocator: bool,
    /// Each function's own instructions. The allocator's are left out, since heap layout alone
    /// moves them.
    instructions_by_function: BTreeMap<String, f64>,
    pub system_calls: f64,
    /// Heap allocations, other than those by which an nginx pool grows.
    pub allocations_outside_pool: f64,
}

/// A function, as callgrind's `fl=` and `fn=` lines name it.
#[derive(Default)]
struct Function<'a> {
    file: &'a str,
    name: &'a str,
}

impl Function<'_> {
    fn is_allocator(&self) -> bool {
        self.file.contains("/malloc/")
    }

    /// What a call from here to `callee` adds to the allocations made outside pools.
    fn allocations_outside_pool(&self, callee: &str) -> f64 {
        if ALLOCATING_FUNCTIONS.contains(&callee) && !self.is_allocator() {
            1.0
        } else if self.file.ends_with("/ngx_palloc.c")
            && ["ngx_alloc", "ngx_memalign"].contains(&callee)
        {
            // Cancels the allocation that the callee goes on to make.
            -1.0
        } else {
            0.0
        }
    }
}

impl Profile {
    pub fn parse(text: &str, requests: usize) -> Result<Self> {
        let per_request = |count: Option<&str>| -> Result<f64> {
            Ok(count.unwrap_or("0").parse::<f64>()? / requests as f64)
        };
        let mut profile = Self::default();
        let mut function = Function::default();
        let (mut file, mut callee) = ("", "");

        let mut lines = text.lines();
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("fl", name)) => file = name,
                Some(("fn", name)) => {
                    function = Function {
                        file,
                        name: without_suffix(name),
                    }
                }
                Some(("cfn", name)) => callee = without_suffix(name),
                Some(("calls", call)) => {
                    let calls = per_request(call.split(' ').next())?;
                    profile.allocations_outside_pool +=
                        calls * function.allocations_outside_pool(callee);
                    // The call's inclusive cost follows, which the callee's own lines repeat.
                    lines.next();
                }
                None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                    // A source line, its instructions and its system calls. Trailing zeros are
                    // omitted.
                    let mut costs = line.split(' ').skip(1);
                    let instructions = per_request(costs.next())?;
                    profile.system_calls += per_request(costs.next())?;
                    if function.is_allocator() {
                        profile.shows_allocator = true;
                    } else {
                        *profile
                            .instructions_by_function
                            .entry(function.name.into())
                            .or_default() += instructions;
                    }
                }
                _ => {}
            }
        }
        Ok(profile)
    }

    /// What this request costs beyond `baseline`.
    pub fn added_over(mut self, baseline: &Self) -> Self {
        for (name, instructions) in &baseline.instructions_by_function {
            *self
                .instructions_by_function
                .entry(name.clone())
                .or_default() -= instructions;
        }
        self.system_calls -= baseline.system_calls;
        self.allocations_outside_pool -= baseline.allocations_outside_pool;
        self
    }

    pub fn instructions(&self) -> f64 {
        self.instructions_by_function.values().sum::<f64>().round()
    }

    /// One line per function that counts, dearest first.
    pub fn breakdown(&self) -> String {
        let mut functions: Vec<_> = self.instructions_by_function.iter().collect();
        functions.retain(|(_, instructions)| instructions.abs() >= 0.5);
        functions.sort_by(|a, b| b.1.total_cmp(a.1));
        functions
            .iter()
            .fold(String::new(), |mut text, (name, instructions)| {
                let _ = writeln!(text, "{instructions:>12.1}  {name}");
                text
            })
    }
}

/// Drops a recursion depth (`'2`) or a symbol version (`@@GLIBC_2.2.5`).
fn without_suffix(name: &str) -> &str {
    name.split(['\'', '@']).next().unwrap_or(name)
}
