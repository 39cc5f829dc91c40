//! Generates the keys and values of the records that a run sends.

/// Generates text from a small vocabulary, which compresses about as well as logs or JSON do. The seed is fixed, so
/// every run sends the same bytes.
pub struct TextGenerator {
    random: fastrand::Rng,
    vocabulary: Vec<Vec<u8>>,
}

impl TextGenerator {
    pub fn new() -> Self {
        let mut text = Self {
            random: fastrand::Rng::with_seed(1),
            vocabulary: Vec::new(),
        };
        text.vocabulary = (0..200).map(|word| text.letters(4 + word % 12)).collect();
        text
    }

    /// Returns random letters and digits.
    pub fn letters(&mut self, size_bytes: usize) -> Vec<u8> {
        (0..size_bytes)
            .map(|_| self.random.alphanumeric() as u8)
            .collect()
    }

    /// Returns random words of the vocabulary, separated by spaces and cut off at `size_bytes`.
    pub fn words(&mut self, size_bytes: usize) -> Vec<u8> {
        let mut words = Vec::new();
        while words.len() < size_bytes {
            words.extend(&self.vocabulary[self.random.usize(..self.vocabulary.len())]);
            words.push(b' ');
        }
        words.truncate(size_bytes);
        words
    }
}
