//! Shares a machine's cores among its ranks.

use std::collections::BTreeSet;

use super::Cluster;
use crate::error::Result;

/// A rank's machine, and the CPUs there that it may run on.
type Allowance = (String, BTreeSet<usize>);

impl Cluster {
    /// How many threads this rank should compute on: its share of the CPUs that the launcher has
    /// given the ranks on its machine. Every rank must call it.
    pub fn threads(&self) -> Result<usize> {
        let available = std::thread::available_parallelism().map_or(1, usize::from);
        let own = allowance().unwrap_or_else(|| (String::new(), BTreeSet::new()));
        let all = self.exchange("counting cores", own.clone())?;
        // A quota on CPU time is that of all the ranks together.
        let has_quota = available < own.1.len();
        let even = available / self.local_size();
        Ok(if own.1.is_empty() || has_quota { even } else { share(&own, &all) }.max(1))
    }
}

/// Each CPU counts in equal parts for the ranks that may run on it.
fn share((machine, cpus): &Allowance, all: &[Allowance]) -> usize {
    let sharers =
        |cpu| all.iter().filter(|(other, theirs)| other == machine && theirs.contains(cpu)).count();
    (cpus.iter().map(|cpu| 1.0 / sharers(cpu) as f64).sum::<f64>() + 1e-9) as usize
}

/// As Linux tells it.
fn allowance() -> Option<Allowance> {
    let machine = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    let ranges = list.trim().split(',').map(range).collect::<Option<Vec<_>>>()?;
    Some((machine, ranges.into_iter().flatten().collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_no_more_than_they_were_given_together() {
        let on = |machine: &str, cpus: std::ops::Range<usize>| (machine.to_owned(), cpus.collect());
        let shares = |all: &[Allowance]| all.iter().map(|own| share(own, all)).collect::<Vec<_>>();
        assert_eq!(shares(&vec![on("a", 8..14); 3]), [2, 2, 2], "a part of a larger machine");
        assert_eq!(shares(&[on("a", 0..4), on("a", 4..8)]), [4, 4], "bound to cores of their own");
        assert_eq!(
            shares(&[on("a", 0..4), on("a", 0..4), on("a", 4..8), on("b", 0..4)]),
            [2, 2, 4, 4]
        );
    }
}
