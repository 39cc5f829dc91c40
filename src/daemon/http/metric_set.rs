//! The samples of one scrape, and their text in Prometheus's format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::util::histogram::{BOUNDS_US, Histogram};

#[derive(Debug)]
pub enum Value {
    Number(f64),
    /// Its sum in seconds, and each bucket's count.
    Buckets(f64, Vec<u64>),
}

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
    fn from(holds: bool) -> Self {
        Self::Number(holds.into())
    }
}

impl From<Histogram> for Value {
    fn from(histogram: Histogram) -> Self {
        Self::Buckets(histogram.sum().as_secs_f64(), histogram.counts().collect())
    }
}

#[derive(Debug)]
pub struct Family {
    pub name: &'static str,
    pub help: &'static str,
    pub labels: Vec<&'static str>,
    kind: MetricType,
    samples: Vec<(Vec<String>, Value)>,
}

impl Family {
    pub fn kind(&self) -> &str {
        self.kind.as_str()
    }
}

#[derive(Debug, Default)]
pub struct Sheet(pub Vec<Family>);

impl Sheet {
    /// A name that ends in `_total` is a counter's, and one that ends in `_duration_seconds` a histogram's.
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
        let samples = samples.into_iter().map(|(labels, value)| (labels.into(), value.into())).collect();
        self.0.push(Family { name, help, labels: labels.into(), kind, samples });
    }

    /// A metric without labels, unless its value is unknown.
    pub fn one(&mut self, name: &'static str, help: &'static str, value: Option<impl Into<Value>>) {
        self.add(name, help, [], value.map(|value| ([], value)));
    }

    pub fn text(self) -> String {
        let mut registry = Registry::default();
        let mut text = String::new();
        registry.register_collector(Box::new(self));
        text::encode_registry(&mut text, &registry).expect("a string takes any text");
        text
    }
}

impl Collector for Sheet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for family in self.0.iter().filter(|family| !family.samples.is_empty()) {
            let mut encoder = encoder.encode_descriptor(family.name, family.help, None, family.kind)?;
            for (labels, value) in &family.samples {
                let labels: Vec<_> =
                    family.labels.iter().copied().zip(labels.iter().map(String::as_str)).collect();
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
            // Counters too, which the library would name as OpenMetrics does. Not every tool reads that.
            Self::Number(number) => encoder.encode_gauge(number),
            Self::Buckets(sum, counts) => {
                let bounds = BOUNDS_US.iter().map(|&us| us as f64 / 1e6).chain([f64::INFINITY]);
                let buckets: Vec<_> = bounds.zip(counts.iter().copied()).collect();
                encoder.encode_histogram::<NoLabelSet>(*sum, counts.iter().sum(), &buckets, None)
            }
        }
    }
}
