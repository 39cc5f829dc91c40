//! A list of CPUs, as `taskset` takes it.

use std::str::FromStr;

/// The last CPU that an affinity mask can name.
const MAX_CPU: usize = libc::CPU_SETSIZE as usize - 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<usize>);

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut cpus = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse::<usize>(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last && last <= MAX_CPU => cpus.extend(first..=last),
                _ => return Err(format!("'{part}' is no CPU or range of CPUs; a list looks like 0-3,8")),
            }
        }
        match (0..cpus.len()).find(|&at| cpus[..at].contains(&cpus[at])) {
            Some(at) => Err(format!("CPU {} is listed twice", cpus[at])),
            None => Ok(Self(cpus)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_holds_numbers_and_rising_ranges() {
        assert_eq!("4-6, 1".parse(), Ok(CpuList(vec![4, 5, 6, 1])));
        for text in ["", "3-1", "0,0", "a", "0-99999999999"] {
            assert!(text.parse::<CpuList>().is_err(), "{text}");
        }
    }
}
