//! Replication's messages, with what they say done to a log. Each part of an input is one frame, after a
//! byte that says whose it is.

use std::rc::Rc;

use super::{decode, encode};
use crate::broker::replication::messages::{Ask, Asks, News, Supplies, Supply};
use crate::protocol::batch::{Compression, Header, Marker};
use crate::protocol::ids::{LeaderEpoch, Offset, ProducerId};
use crate::protocol::wire::{DivergingEpoch, Records};
use crate::storage::log::Log;
use crate::testing::fuzz::batches::{put_checksums_right, sample};
use crate::testing::fuzz::recovery::{open, read_all};
use crate::testing::fuzz::simulate;
use crate::testing::sim::Sim;

const FROM_FOLLOWER: u8 = 0;
const FROM_LEADER: u8 = 1;

pub fn run<'a>(frames: impl Iterator<Item = &'a [u8]>) -> bool {
    let conversation = async {
        let mut log = open().await.expect("it is new");
        for frame in frames {
            match frame.split_first()? {
                (&FROM_FOLLOWER, frame) => answer(&log, decode(frame)?).await?,
                (_, frame) => {
                    for supply in decode::<Supplies>(frame)?.supplies {
                        log = follow(log, &supply, frame).await?;
                    }
                }
            }
        }
        read_all(&log).await.ok()?;
        log.close().await.expect("the disk is sound");
        assert_eq!(open().await.expect("what was copied opens").end_offset(), log.end_offset());
        Some(())
    };
    simulate(conversation).is_some()
}

async fn answer(log: &Log<Sim>, Asks { asks, .. }: Asks) -> Option<()> {
    for ask in asks.iter().filter(|ask| ask.end >= log.first_stored_offset()) {
        log.epochs().end_of(ask.last_epoch, log.end_offset());
        log.read_for_follower(ask.end, 200).await.ok()?;
    }
    Some(())
}

async fn follow(log: Rc<Log<Sim>>, supply: &Supply, frame: &[u8]) -> Option<Rc<Log<Sim>>> {
    if let Some(offset) = supply.restart_at {
        return log.restart_at(offset).await.ok();
    } else if let Some(DivergingEpoch { end_offset, .. }) = supply.diverging {
        (0..log.end_offset().0).contains(&end_offset.0).then_some(())?;
        return log.truncate(end_offset).await.ok();
    }
    let mut records = supply.records.in_frame(frame).to_vec();
    put_checksums_right(&mut records);
    log.append_copies(&records, supply.leader_epoch).ok()?;
    log.first_from(0).await.ok()?;
    log.raise_high_watermark(supply.news.high_watermark);
    log.raise_start(supply.news.start.min(log.high_watermark()));
    Some(log)
}

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    let supplied = |supply: Supply, records: &[u8]| {
        let supplies = vec![Supply { records: Records::hole(records.len()), ..supply }];
        [vec![FROM_LEADER], encode(&Supplies { supplies, ..Supplies::default() }, records)].concat()
    };
    let transaction = |base: i64, epoch: i32| {
        let (header, body) = sample(Compression::None, Some((ProducerId(5), 0, base as i32)), 1);
        let marker = Marker { commits: false, coordinator_epoch: 0 }.batch((ProducerId(5), 0), 1);
        let placed = |(header, body): (Header, Vec<u8>), offset| {
            let header = Header { base_offset: Offset(offset), leader_epoch: LeaderEpoch(epoch), ..header };
            [&header.encode()[..], &body].concat()
        };
        let records = [placed((header.in_transaction(), body), base), placed(marker, base + 3)].concat();
        let news = News { high_watermark: Offset(base), ..News::default() };
        supplied(Supply { leader_epoch: LeaderEpoch(epoch), news, ..Supply::default() }, &records)
    };
    let diverging = Some(DivergingEpoch { epoch: LeaderEpoch(1), end_offset: Offset(8) });
    let cut = supplied(Supply { diverging, ..Supply::default() }, &[]);
    let restart = supplied(Supply { restart_at: Some(Offset(20)), ..Supply::default() }, &[]);
    let asks = Asks {
        asks: vec![Ask { end: Offset(3), ..Ask::default() }],
        withdrawn: vec![Default::default()],
        ..Asks::default()
    };
    vec![
        vec![transaction(0, 0), [vec![FROM_FOLLOWER], encode(&asks, &[])].concat()],
        vec![transaction(0, 0), transaction(4, 1), transaction(8, 1), cut, transaction(8, 2)],
        vec![restart, transaction(20, 3)],
    ]
}
