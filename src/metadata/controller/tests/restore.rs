//! Tests of the steps of a restore.

use super::*;
use crate::metadata::{CredentialChange, ProtocolVersion, Restore};
use crate::protocol::ids::ProducerId;

fn take(image: &mut Image, step: impl Into<RestoreStep>) -> RestoreMetadataResponse {
    run(image, RestoreMetadataRequest { step: step.into() })
}

fn begin(backup_id: &str) -> BeginRestore {
    BeginRestore {
        name: "t".to_owned(),
        partition_count: 1,
        replication_factor: 1,
        settings: Vec::new(),
        restore: Restore {
            backup_id: backup_id.to_owned(),
            ..Restore::default()
        },
    }
}

fn upgraded_image() -> Image {
    let mut image = Image::default();
    start(&mut image, 1);
    image.protocol_version = ProtocolVersion::RESTORES;
    image
}

#[test]
fn only_the_same_restore_resumes_a_topic_also_after_a_snapshot_and_only_until_it_is_finished() {
    let mut before = upgraded_image();
    let id = take(&mut before, begin("a")).topic_id;
    let mut image = Image::default();
    (before.snapshot_records().iter()).for_each(|record| image.replay(record).unwrap());
    assert!(image.topics["t"].is_being_restored());
    assert_eq!(take(&mut image, begin("a")).topic_id, id);
    assert_eq!(
        take(&mut image, begin("b")).error_code,
        ErrorCode::TOPIC_ALREADY_EXISTS
    );

    let finish = FinishRestore {
        topic_ids: vec![id],
        now_ms: 1,
    };
    assert_eq!(take(&mut image, finish).error_code, ErrorCode::NONE);
    assert!(!image.topics["t"].is_being_restored());
    assert_eq!(
        take(&mut image, begin("a")).error_code,
        ErrorCode::TOPIC_ALREADY_EXISTS
    );
}

#[test]
fn a_step_that_is_invalid_or_too_new_for_some_node_changes_nothing() {
    let mut image = upgraded_image();
    take(&mut image, Access::default());
    let before = image.clone();
    let malformed = CredentialChange {
        user: "ann".to_owned(),
        credential: Some(Default::default()),
        ..Default::default()
    };
    let steps: [RestoreStep; 3] = [
        SkipProducerIds {
            used_below: ProducerId(i64::MAX),
        }
        .into(),
        Access {
            credentials: vec![malformed],
            ..Access::default()
        }
        .into(),
        FinishRestore {
            topic_ids: vec![Default::default()],
            now_ms: 1,
        }
        .into(),
    ];
    for step in steps {
        assert!(take(&mut image, step).error_code.is_error());
    }
    assert_eq!(image, before);
    image.protocol_version = ProtocolVersion::FIRST;
    assert!(take(&mut image, begin("a")).error_code.is_error() && image.topics.is_empty());
}
