//! Parses a list of CPUs in the syntax of `taskset`, such as `0-3,8`.

use std::str::FromStr;

/// The highest CPU number that fits in an affinity mask.
const MAX_CPU: usize = libc::CPU_SETSIZE as usize - 1;

/// CPU numbers in the order in which they were listed, with none repeated.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<usize>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CpuListError {
    #[error("'{0}' is no CPU or range of CPUs; a list looks like 0-3,8")]
    Malformed(String),
    #[error("CPU {0} is listed twice")]
    Repeated(usize),
}

impl FromStr for CpuList {
    type Err = CpuListError;

    fn from_str(text: &str) -> Result<Self, CpuListError> {
        let mut cpus = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse::<usize>(), last.trim().parse()) {
                (Ok(first), Ok(last)) if first <= last && last <= MAX_CPU => cpus.extend(first..=last),
                _ => return Err(CpuListError::Malformed(part.to_owned())),
            }
        }
        for (index, cpu) in cpus.iter().enumerate() {
            if cpus[..index].contains(cpu) {
                return Err(CpuListError::Repeated(*cpu));
            }
        }
        Ok(Self(cpus))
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
