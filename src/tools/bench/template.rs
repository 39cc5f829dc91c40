//! A produce request that is built once and stamped for each send, at a cost that ignores its size.

use super::{BenchError, Common, Result, cannot};
use crate::client::Topic;
use crate::protocol::batch::{BatchBuilder, Header};
use crate::protocol::ids::ProducerId;
use crate::protocol::wire::{
    ProducePartition, ProduceRequest, ProduceTopic, Records, Request, encode_request,
};

/// Brokers refuse larger requests unless they are told otherwise.
const MAX_REQUEST_BYTES: usize = 100 << 20;
const CORRELATION_ID_AT: usize = 8;

/// The one batch that a run sends over and over.
pub struct Batch {
    pub header: Header,
    body: Vec<u8>,
    body_crc: u32,
    /// What each bit of the header's checksum becomes once the body has followed it. A CRC is linear,
    /// so these give the whole batch's checksum without reading the body again.
    crc_columns: [u32; 32],
}

impl Batch {
    pub fn new(settings: &Common) -> Result<Self> {
        fits(settings.batch_size.max(settings.record_size + settings.key_size.unwrap_or(0)))?;
        let mut text = Text::new();
        let mut build = |limit: i32| {
            let mut builder = BatchBuilder::default();
            let mut fitting = 1;
            while builder.record_count() < limit
                && (builder.record_count() == 0 || builder.size_bytes() <= settings.batch_size)
            {
                let key = settings.key_size.map(|size| text.letters(size));
                builder.push(0, key.as_deref(), Some(&text.words(settings.record_size)), &[]);
                if builder.size_bytes() <= settings.batch_size {
                    fitting = builder.record_count();
                }
            }
            (builder, fitting)
        };
        // A builder cannot take a record back, so a first pass finds how many fit.
        let (_, fitting) = build(i32::MAX);
        let mut bytes = Vec::new();
        let header = build(fitting).0.finish(settings.compression, None, &mut bytes);
        let header = header.map_err(cannot("compress the batch"))?;
        let body = bytes.split_off(Header::LEN);
        let crc_columns = std::array::from_fn(|bit| crc32c::crc32c_combine(1 << bit, 0, body.len()));
        Ok(Self { header, body_crc: crc32c::crc32c(&body), body, crc_columns })
    }

    fn checksum(&self, header: &Header) -> u32 {
        let of_header = header.checksum(&[]);
        (0..32).fold(self.body_crc, |crc, bit| crc ^ (self.crc_columns[bit] * (of_header >> bit & 1)))
    }
}

fn fits(request_bytes: usize) -> Result<()> {
    if request_bytes > MAX_REQUEST_BYTES {
        return Err(BenchError::Settings(format!("a request may hold at most {MAX_REQUEST_BYTES} bytes")));
    }
    Ok(())
}

/// Seeded words from a small vocabulary, which compress about as well as logs or JSON do.
struct Text {
    random: fastrand::Rng,
    vocabulary: Vec<Vec<u8>>,
}

impl Text {
    fn new() -> Self {
        let mut text = Self { random: fastrand::Rng::with_seed(1), vocabulary: Vec::new() };
        text.vocabulary = (0..200).map(|word| text.letters(4 + word % 12)).collect();
        text
    }

    fn letters(&mut self, size_bytes: usize) -> Vec<u8> {
        (0..size_bytes).map(|_| self.random.alphanumeric() as u8).collect()
    }

    fn words(&mut self, size_bytes: usize) -> Vec<u8> {
        let mut words = Vec::new();
        while words.len() < size_bytes {
            words.extend(&self.vocabulary[self.random.usize(..self.vocabulary.len())]);
            words.push(b' ');
        }
        words.truncate(size_bytes);
        words
    }
}

/// What differs from one request to the next.
#[derive(Default)]
pub struct Stamp {
    pub correlation_id: i32,
    pub timestamp_ms: i64,
    pub producer: Option<(ProducerId, i16)>,
    /// Each batch's partition and first sequence number.
    pub batches: Vec<(i32, i32)>,
}

pub struct Template<'a> {
    batch: &'a Batch,
    frame: Vec<u8>,
    /// Where each partition's index and its batch lie in the frame.
    places: Vec<(usize, usize)>,
}

impl<'a> Template<'a> {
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
        fits(size_bytes * batches)?;
        let partition_data = vec![ProducePartition { index: 0, records: Records::hole(size_bytes) }; batches];
        let topic_data = vec![ProduceTopic { name: topic.name.clone(), topic_id: topic.id, partition_data }];
        let request = ProduceRequest { transactional_id: None, acks, timeout_ms, topic_data };
        let mut encoded = Vec::new();
        let mut holes = Vec::new();
        encode_request(&request, version, 0, client_id, &mut encoded, &mut holes);

        let flexible = version >= ProduceRequest::FIRST_FLEXIBLE;
        let length_bytes = if flexible { (size_bytes + 1).ilog2() as usize / 7 + 1 } else { 4 };
        let mut frame = Vec::new();
        let mut places = Vec::new();
        let mut from = 0;
        for hole in holes {
            frame.extend(&encoded[from..hole]);
            places.push((frame.len() - length_bytes - 4, frame.len()));
            frame.extend([0; Header::LEN]);
            frame.extend(&batch.body);
            from = hole;
        }
        frame.extend(&encoded[from..]);
        Ok(Self { batch, frame, places })
    }

    /// The whole frame, size prefix included. The same stamp always gives the same bytes.
    pub fn stamped(&mut self, stamp: &Stamp) -> &[u8] {
        self.frame[CORRELATION_ID_AT..][..4].copy_from_slice(&stamp.correlation_id.to_be_bytes());
        let mut header = self.batch.header;
        (header.base_timestamp_ms, header.max_timestamp_ms) = (stamp.timestamp_ms, stamp.timestamp_ms);
        for (&(index_at, batch_at), &(partition, sequence)) in self.places.iter().zip(&stamp.batches) {
            if let Some((id, epoch)) = stamp.producer {
                (header.producer_id, header.producer_epoch, header.base_sequence) = (id, epoch, sequence);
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
    use crate::protocol::batch::{Inflater, check_envelope, check_records};
    use crate::protocol::ids::Uuid;
    use crate::protocol::wire::RequestHeader;

    fn batch(flags: &str) -> Batch {
        let matches =
            Common::augment_args(Command::new("").no_binary_name(true)).get_matches_from(flags.split(' '));
        Batch::new(&Common::from_arg_matches(&matches).unwrap()).unwrap()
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
            assert!((16205 / 6..16205 / 2).contains(&size_bytes), "{codec}: {size_bytes}");
        }
    }

    #[test]
    fn a_stamped_request_passes_the_brokers_validation() {
        let topic = Topic { name: "t".to_owned(), id: Uuid([7; 16]), leaders: Vec::new() };
        let batches = vec![(3, 0), (70_000, i32::MAX)];
        let stamp =
            Stamp { correlation_id: 9, timestamp_ms: 1234, producer: Some((ProducerId(5), 1)), batches };
        for flags in
            ["--batch-size 0 --record-size 0", "--key-size 8 --batch-size 20KB", "--compression zstd"]
        {
            for version in [3, 9, 13] {
                let batch = batch(flags);
                let mut template = Template::new(&batch, &topic, "bench", version, -1, 1, 2).unwrap();
                let frame = &template.stamped(&stamp)[4..];
                let header = RequestHeader::decode(frame).unwrap();
                let mut request = ProduceRequest::default();
                header.decode_body(frame, &mut request).unwrap();
                assert_eq!(header.correlation_id, 9);
                let sent = request.topic_data[0].partition_data.iter().map(|partition| {
                    let bytes = partition.records.in_frame(frame);
                    let header = check_envelope(bytes).unwrap();
                    let mut inflater = Inflater::new(1 << 20);
                    assert_eq!(
                        check_records(
                            header,
                            bytes,
                            inflater.records(&header, bytes).unwrap(),
                            &Default::default()
                        ),
                        Ok(header)
                    );
                    (partition.index, header.base_sequence)
                });
                assert_eq!(sent.collect::<Vec<_>>(), stamp.batches);
            }
        }
    }
}
