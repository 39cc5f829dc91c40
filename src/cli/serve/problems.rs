//! Collects the problems of a configuration, so that the operator can fix them all at once.

use std::fmt::Display;

#[derive(Default)]
pub struct Problems(Vec<String>);

impl Problems {
    /// Adds a problem, unless another check has already found it.
    pub fn add(&mut self, problem: impl Display) {
        let problem = problem.to_string();
        if !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    pub fn add_all(&mut self, problems: impl IntoIterator<Item = impl Display>) {
        problems.into_iter().for_each(|problem| self.add(problem));
    }

    /// Adds the problems of `other`, and returns whether it had any.
    pub fn merge(&mut self, other: Self) -> bool {
        let has_any = !other.0.is_empty();
        self.add_all(other.0);
        has_any
    }

    /// Returns the result's value, or adds its error.
    pub fn note<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|problem| self.add(problem)).ok()
    }

    /// Fails with one line for each problem, if there are any.
    pub fn into_result(self) -> Result<(), String> {
        if self.0.is_empty() {
            Ok(())
        } else {
            Err(self.0.join("\n"))
        }
    }
}
