//! Holds the samples of one scrape, and encodes them in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::util::histogram::{BOUNDS_US, Histogram};

/// The value of one sample.
#[derive(Debug)]
pub enum Value {
    Number(f64),
    /// A histogram, with the count of each bucket.
    Buckets {
        sum_seconds: f64,
        counts: Vec<u64>,
    },
}

/// Implements `From` for `Value` for each of the given number types.
macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl From<$type> for Value {
            fn from(number: $type) -> Self {
                Self::Number(number as f64)
            }
        }
    )*};
}

numbers!(f64, u64, i64, usize);

impl From<bool> for Value {
    fn from(is_true: bool) -> Self {
        Self::Number(is_true.into())
    }
}

impl From<Histogram> for Value {
    fn from(histogram: Histogram) -> Self {
        Self::Buckets {
            sum_seconds: histogram.sum().as_secs_f64(),
            counts: histogram.counts().collect(),
        }
    }
}

#[derive(Debug)]
struct Sample {
    /// The value of each of the family's labels.
    labels: Vec<String>,
    value: Value,
}

/// One metric, with a sample for each combination of its labels.
#[derive(Debug)]
pub struct Family {
    pub name: &'static str,
    pub help: &'static str,
    pub labels: Vec<&'static str>,
    kind: MetricType,
    samples: Vec<Sample>,
}

impl Family {
    /// Returns the Prometheus type: counter, gauge or histogram.
    pub fn kind(&self) -> &str {
        self.kind.as_str()
    }
}

/// The metrics of one scrape.
#[derive(Debug, Default)]
pub struct MetricSet {
    pub families: Vec<Family>,
}

impl MetricSet {
    /// Adds a metric, whose name decides its type. A name that ends in `_total` makes a counter, one that ends in
    /// `_duration_seconds` a histogram, and any other a gauge.
    pub fn add<const N: usize>(
        &mut self,
        name: &'static str,
        help: &'static str,
        labels: [&'static str; N],
        samples: impl IntoIterator<Item = ([String; N], impl Into<Value>)>,
    ) {
        let kind = match name {
            _ if name.ends_with("_total") => MetricType::Counter,
            _ if name.ends_with("_duration_seconds") => MetricType::Histogram,
            _ => MetricType::Gauge,
        };
        let samples = samples
            .into_iter()
            .map(|(labels, value)| Sample {
                labels: labels.into(),
                value: value.into(),
            })
            .collect();
        self.families.push(Family {
            name,
            help,
            labels: labels.into(),
            kind,
            samples,
        });
    }

    /// Adds a metric without labels. If `value` is `None`, the metric has no sample and is left out of the text.
    pub fn add_single(&mut self, name: &'static str, help: &'static str, value: Option<impl Into<Value>>) {
        self.add(name, help, [], value.map(|value| ([], value)));
    }

    /// Returns the metrics in Prometheus's text format.
    pub fn into_text(self) -> String {
        let mut registry = Registry::default();
        let mut text = String::new();
        registry.register_collector(Box::new(self));
        text::encode_registry(&mut text, &registry).expect("a string takes any text");
        text
    }
}

impl Collector for MetricSet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for family in self.families.iter().filter(|family| !family.samples.is_empty()) {
            let mut encoder = encoder.encode_descriptor(family.name, family.help, None, family.kind)?;
            for Sample { labels, value } in &family.samples {
                let labels: Vec<_> = family
                    .labels
                    .iter()
                    .copied()
                    .zip(labels.iter().map(String::as_str))
                    .collect();
                if labels.is_empty() {
                    value.encode(&mut encoder)?;
                } else {
                    value.encode(&mut encoder.encode_family(&labels)?)?;
                }
            }
        }
        Ok(())
    }
}

impl Value {
    fn encode(&self, encoder: &mut MetricEncoder<'_>) -> fmt::Result {
        match self {
            // Counters are encoded like gauges. The library's `encode_counter` follows OpenMetrics, and would append
            // `_total` to the sample's name but not to the name in its `# TYPE` line. Not every tool reads that.
            Self::Number(number) => encoder.encode_gauge(number),
            Self::Buckets { sum_seconds, counts } => {
                let bounds = BOUNDS_US.iter().map(|&us| us as f64 / 1e6).chain([f64::INFINITY]);
                let buckets: Vec<_> = bounds.zip(counts.iter().copied()).collect();
                encoder.encode_histogram::<NoLabelSet>(*sum_seconds, counts.iter().sum(), &buckets, None)
            }
        }
    }
}
