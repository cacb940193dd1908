//! What Linux tells of this process's memory. Elsewhere nothing is known.

use std::path::Path;

/// The most that this process can come to hold, within its own limits and its control groups'.
pub(crate) fn available() -> Option<f64> {
    available_under(Path::new("/"))
}

/// The most that this process has held so far.
pub(super) fn peak_so_far() -> Option<f64> {
    Some(1024.0 * number_after("VmHWM:", Path::new("/proc/self/status"))?)
}

fn number_after(key: &str, file: &Path) -> Option<f64> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()
}

fn available_under(root: &Path) -> Option<f64> {
    let own = |key| 1024.0 * number_after(key, &root.join("proc/self/status")).unwrap_or(0.0);
    let resident = own("VmRSS:");
    let mut most = 1024.0 * number_after("MemAvailable:", &root.join("proc/meminfo"))? + resident;
    // `ulimit -v` and `-d` also count what is mapped and has not been touched, such as the stack of training.
    let stack = |limit: f64| crate::ops::stack_bytes(limit as usize) as f64;
    for (name, mapped) in [("Max address space", "VmSize:"), ("Max data size", "VmData:")] {
        let limit = number_after(name, &root.join("proc/self/limits"));
        most = limit.map_or(most, |limit| most.min(limit - (own(mapped) - resident).max(0.0) - stack(limit)));
    }
    for line in std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        most =
            groups.filter_map(|group| number_after("", &root.join(mount).join(group).join(file))).fold(most, f64::min);
    }
    Some(most)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_wins() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| crate::atomic::write(&root.path().join(path), text).unwrap();
        write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 4000 kB\n");
        write("proc/self/status", "VmSize:\t1500 kB\nVmRSS:\t1000 kB\nVmData:\t900 kB\n");
        write(
            "proc/self/limits",
            "Max data size  unlimited  unlimited  bytes\nMax address space  unlimited  unlimited\n",
        );
        write("proc/self/cgroup", "4:memory:/old\n0::/outer/inner\n");
        write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
        assert_eq!(available_under(root.path()), Some(5_120_000.0));
        write("sys/fs/cgroup/outer/memory.max", "3000000\n");
        assert_eq!(available_under(root.path()), Some(3e6));
        write("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "2000000\n");
        assert_eq!(available_under(root.path()), Some(2e6));
        write("proc/self/limits", "Max address space  2312000  unlimited  bytes\n");
        assert_eq!(available_under(root.path()), Some(1.8e6 - 72_250.0));
        write("proc/self/limits", "Max data size  1200000  unlimited  bytes\n");
        assert_eq!(available_under(root.path()), Some(1.2e6 - 37_500.0));
    }
}
