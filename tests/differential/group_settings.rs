//! Generates requests about the settings of one group, and lists the resources that have settings.

use raudal::protocol::wire::*;

use crate::world::{Step, World};

pub const STEPS: &[Step] = &[
    ("IncrementalAlterConfigs", change),
    ("IncrementalAlterConfigs", change),
    ("AlterConfigs", replace),
    ("DescribeConfigs", describe),
    ("DescribeConfigs", describe),
    ("ListConfigResources", list),
];

/// Each setting with valid values, among them the ends of its range, and with invalid ones.
const SETTINGS: &[(&str, &[&str], &[&str])] = &[
    (
        "consumer.heartbeat.interval.ms",
        &["5000", "15000"],
        &["4999", "15001"],
    ),
    (
        "consumer.session.timeout.ms",
        &["45000", "60000"],
        &["44999", "60001"],
    ),
    (
        "share.heartbeat.interval.ms",
        &["5000", "15000"],
        &["4999", "15001"],
    ),
    (
        "share.session.timeout.ms",
        &["45000", "60000"],
        &["44999", "60001"],
    ),
    (
        "share.record.lock.duration.ms",
        &["15000", "60000"],
        &["14999", "60001"],
    ),
    ("share.delivery.count.limit", &["2", "10"], &["1", "11", "many"]),
    (
        "share.partition.max.record.locks",
        &["100", "4000"],
        &["99", "4001"],
    ),
    (
        "share.auto.offset.reset",
        &["earliest", "latest", "by_duration:P1DT2H"],
        &["none", "by_duration", "by_duration:-PT1H", "by_duration:1h"],
    ),
    ("share.isolation.level", &["read_committed"], &["serializable"]),
    ("share.renew.acknowledge.enable", &["false"], &["0"]),
    (
        "errors.deadletterqueue.topic.name",
        &["dlq.jobs", "jobs"],
        &["__jobs"],
    ),
    ("errors.deadletterqueue.copy.record.enable", &["true"], &["yes"]),
];

impl World {
    fn group_setting(&mut self) -> NewTopicConfig {
        let (name, valid, invalid) = self.pick(SETTINGS);
        let valid = self.pick(valid);
        NewTopicConfig {
            value: Some(self.mostly(valid, invalid).into()),
            name: self.mostly(name, &["retention.ms"]).into(),
        }
    }

    fn group_with_settings(&mut self) -> String {
        self.mostly(self.name("g"), &[String::new()])
    }
}

fn change(w: &mut World) {
    let NewTopicConfig { name, value } = w.group_setting();
    let configs = vec![ConfigChange {
        name,
        config_operation: w.pick(&[0, 0, 0, 0, 1, 2]),
        value,
    }];
    let resources = vec![ResourceToChange {
        resource_type: resource_type::GROUP,
        resource_name: w.group_with_settings(),
        configs,
    }];
    let validate_only = w.random.u8(..8) == 0;
    w.change(&IncrementalAlterConfigsRequest {
        resources,
        validate_only,
    });
}

fn replace(w: &mut World) {
    let resources = vec![ResourceToReplace {
        resource_type: resource_type::GROUP,
        resource_name: w.group_with_settings(),
        configs: (0..w.random.usize(..2)).map(|_| w.group_setting()).collect(),
    }];
    w.change(&AlterConfigsRequest {
        resources,
        validate_only: false,
    });
}

fn describe(w: &mut World) {
    let resources = vec![ConfigResource {
        resource_type: resource_type::GROUP,
        resource_name: w.group_with_settings(),
        configuration_keys: Some(SETTINGS.iter().map(|(name, ..)| (*name).into()).collect()),
    }];
    let include_synonyms = w.random.bool();
    w.call(&DescribeConfigsRequest {
        resources,
        include_synonyms,
        include_documentation: false,
    });
}

fn list(w: &mut World) {
    let types = w.pick(&[&[][..], &[2], &[4, 8], &[16], &[32]]);
    let resource_types = w.mostly(types, &[&[3]]).into();
    w.call(&ListConfigResourcesRequest { resource_types });
}
