//! A produce request that is encoded once. Each send overwrites only the few fields that change, so its cost does not
//! depend on the size of the records.

use crc_fast::CrcAlgorithm;

use super::text::TextGenerator;
use super::{BenchError, CommonSettings, Result, cannot};
use crate::client::Topic;
use crate::protocol::batch::{BatchBuilder, Header};
use crate::protocol::ids::ProducerIdAndEpoch;
use crate::protocol::wire::{
    ProducePartition, ProduceRequest, ProduceTopic, Records, Request, encode_request,
};

/// The default `socket.request.max.bytes`, above which brokers refuse a request.
const MAX_REQUEST_BYTES: usize = 100 << 20;
/// The correlation id follows the frame's size, the API key and the API version.
const CORRELATION_ID_POSITION: usize = 8;

/// The one batch that a run sends over and over.
pub struct Batch {
    pub header: Header,
    body: Vec<u8>,
    body_crc: u32,
    /// For each bit of the header's checksum, what that bit contributes to the checksum once the body has been
    /// appended. A CRC is linear, so these values give the whole batch's checksum without reading the body again.
    crc_columns: [u32; 32],
}

impl Batch {
    /// Builds a batch with as many records as fit in `--batch-size`, and at least one.
    pub fn new(settings: &CommonSettings) -> Result<Self> {
        Self::with_at_most(i32::MAX, settings)
    }

    /// Works like [`Self::new`], but puts no more than `max_records` into the batch.
    pub fn with_at_most(max_records: i32, settings: &CommonSettings) -> Result<Self> {
        check_request_size(
            settings
                .batch_size
                .max(settings.record_size + settings.key_size.unwrap_or(0)),
        )?;
        let mut text = TextGenerator::new();
        let mut build = |limit: i32| {
            let mut builder = BatchBuilder::default();
            let mut fitting_records = 1;
            while builder.record_count() < limit
                && (builder.record_count() == 0 || builder.size_bytes() <= settings.batch_size)
            {
                let key = settings.key_size.map(|size| text.letters(size));
                builder.push(0, key.as_deref(), Some(&text.words(settings.record_size)), &[]);
                if builder.size_bytes() <= settings.batch_size {
                    fitting_records = builder.record_count();
                }
            }
            (builder, fitting_records)
        };
        // A builder cannot remove a record, so a first pass finds out how many fit.
        let (_, fitting_records) = build(max_records);
        let mut bytes = Vec::new();
        let header = build(fitting_records)
            .0
            .finish(settings.compression, None, &mut bytes);
        let header = header.map_err(cannot("compress the batch"))?;
        let body = bytes.split_off(Header::LEN);
        let crc_columns = std::array::from_fn(|bit| {
            crc_fast::checksum_combine(CrcAlgorithm::Crc32Iscsi, 1 << bit, 0, body.len() as u64) as u32
        });
        Ok(Self {
            header,
            body_crc: crc_fast::crc32_iscsi(&body),
            body,
            crc_columns,
        })
    }

    /// Returns the checksum of this batch's body under `header`.
    fn checksum(&self, header: &Header) -> u32 {
        let header_crc = header.checksum(&[]);
        let mut crc = self.body_crc;
        for (bit, column) in self.crc_columns.iter().enumerate() {
            let bit_value = (header_crc >> bit) & 1;
            crc ^= column * bit_value;
        }
        crc
    }
}

fn check_request_size(request_bytes: usize) -> Result<()> {
    if request_bytes > MAX_REQUEST_BYTES {
        return Err(BenchError::Settings(format!(
            "a request may hold at most {MAX_REQUEST_BYTES} bytes"
        )));
    }
    Ok(())
}

/// The fields that differ from one request to the next.
#[derive(Default)]
pub struct RequestFields {
    pub correlation_id: i32,
    pub timestamp_ms: i64,
    /// The producer's id and epoch, if it is idempotent.
    pub producer: Option<ProducerIdAndEpoch>,
    pub batches: Vec<BatchFields>,
}

/// The fields that differ from one batch of a request to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct BatchFields {
    pub partition: i32,
    pub base_sequence: i32,
}

/// The positions in the frame of one partition's index and of its batch.
struct BatchSlot {
    index_at: usize,
    batch_at: usize,
}

/// An encoded produce request that carries the same batch for one or more partitions.
pub struct RequestTemplate<'a> {
    batch: &'a Batch,
    frame: Vec<u8>,
    slots: Vec<BatchSlot>,
}

impl<'a> RequestTemplate<'a> {
    pub fn new(
        batch: &'a Batch,
        topic: &Topic,
        client_id: &str,
        version: i16,
        acks: i16,
        timeout_ms: i32,
        batches: usize,
    ) -> Result<Self> {
        let size_bytes = batch.header.size_bytes;
        check_request_size(size_bytes * batches)?;
        let partition_data = vec![
            ProducePartition {
                index: 0,
                records: Records::hole(size_bytes)
            };
            batches
        ];
        let topic_data = vec![ProduceTopic {
            name: topic.name.clone(),
            topic_id: topic.id,
            partition_data,
        }];
        let request = ProduceRequest {
            transactional_id: None,
            acks,
            timeout_ms,
            topic_data,
        };
        let mut encoded = Vec::new();
        let mut holes = Vec::new();
        encode_request(&request, version, 0, client_id, &mut encoded, &mut holes);

        // The encoder leaves a hole for each batch. Before the hole come the partition's index, in 4 bytes, and the
        // batch's length, which is a varint in flexible versions.
        let flexible = version >= ProduceRequest::FIRST_FLEXIBLE;
        let length_bytes = if flexible {
            (size_bytes + 1).ilog2() as usize / 7 + 1
        } else {
            4
        };
        let mut frame = Vec::new();
        let mut slots = Vec::new();
        let mut from = 0;
        for hole in holes {
            frame.extend(&encoded[from..hole]);
            slots.push(BatchSlot {
                index_at: frame.len() - length_bytes - 4,
                batch_at: frame.len(),
            });
            frame.extend([0; Header::LEN]);
            frame.extend(&batch.body);
            from = hole;
        }
        frame.extend(&encoded[from..]);
        Ok(Self { batch, frame, slots })
    }

    /// Writes `fields` into the request, and returns the whole frame with its size prefix. The same fields always give
    /// the same bytes, so a partial write can be resumed after another producer has used the template.
    pub fn render(&mut self, fields: &RequestFields) -> &[u8] {
        self.frame[CORRELATION_ID_POSITION..][..4].copy_from_slice(&fields.correlation_id.to_be_bytes());
        let mut header = self.batch.header;
        header.base_timestamp_ms = fields.timestamp_ms;
        header.max_timestamp_ms = fields.timestamp_ms;
        for (
            &BatchSlot { index_at, batch_at },
            &BatchFields {
                partition,
                base_sequence,
            },
        ) in self.slots.iter().zip(&fields.batches)
        {
            if let Some(ProducerIdAndEpoch { id, epoch }) = fields.producer {
                header.producer_id = id;
                header.producer_epoch = epoch;
                header.base_sequence = base_sequence;
            }
            header.crc = self.batch.checksum(&header);
            self.frame[index_at..][..4].copy_from_slice(&partition.to_be_bytes());
            self.frame[batch_at..][..Header::LEN].copy_from_slice(&header.encode());
        }
        &self.frame
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::protocol::batch::{Decompressor, check_header_and_checksum, check_records};
    use crate::protocol::ids::{ProducerId, Uuid};
    use crate::protocol::wire::RequestHeader;

    fn batch(flags: &str) -> Batch {
        let matches = CommonSettings::augment_args(Command::new("").no_binary_name(true))
            .get_matches_from(flags.split(' '));
        Batch::new(&CommonSettings::from_arg_matches(&matches).unwrap()).unwrap()
    }

    #[test]
    fn a_batch_holds_the_records_that_fit_and_at_least_one() {
        assert_eq!(batch("--batch-size 16KiB").header.record_count, 16);
        assert_eq!(batch("--batch-size 16205").header.size_bytes, 16205);
        assert_eq!(batch("--batch-size 16204").header.record_count, 15);
        assert_eq!(batch("--batch-size 0").header.record_count, 1);
    }

    #[test]
    fn values_compress_but_not_absurdly() {
        for codec in ["lz4", "zstd"] {
            let size_bytes = batch(&format!("--compression {codec}")).header.size_bytes;
            assert!(
                (16205 / 6..16205 / 2).contains(&size_bytes),
                "{codec}: {size_bytes}"
            );
        }
    }

    #[test]
    fn a_rendered_request_passes_the_brokers_validation() {
        let topic = Topic {
            name: "t".to_owned(),
            id: Uuid([7; 16]),
            leaders: Vec::new(),
        };
        let batches = vec![
            BatchFields {
                partition: 3,
                base_sequence: 0,
            },
            BatchFields {
                partition: 70_000,
                base_sequence: i32::MAX,
            },
        ];
        let fields = RequestFields {
            correlation_id: 9,
            timestamp_ms: 1234,
            producer: Some(ProducerIdAndEpoch::new(ProducerId(5), 1)),
            batches,
        };
        for flags in [
            "--batch-size 0 --record-size 0",
            "--key-size 8 --batch-size 20KB",
            "--compression zstd",
        ] {
            for version in [3, 9, 13] {
                let batch = batch(flags);
                let mut template = RequestTemplate::new(&batch, &topic, "bench", version, -1, 1, 2).unwrap();
                let frame = &template.render(&fields)[4..];
                let header = RequestHeader::decode(frame).unwrap();
                let mut request = ProduceRequest::default();
                header.decode_body(frame, &mut request).unwrap();
                assert_eq!(header.correlation_id, 9);
                let sent = request.topic_data[0].partition_data.iter().map(|partition| {
                    let bytes = partition.records.in_frame(frame);
                    let header = check_header_and_checksum(bytes).unwrap();
                    let mut inflater = Decompressor::new(1 << 20);
                    assert_eq!(
                        check_records(
                            header,
                            bytes,
                            inflater.records(&header, bytes).unwrap(),
                            &Default::default()
                        ),
                        Ok(header)
                    );
                    BatchFields {
                        partition: partition.index,
                        base_sequence: header.base_sequence,
                    }
                });
                assert_eq!(sent.collect::<Vec<_>>(), fields.batches);
            }
        }
    }
}
