//! Changes the settings of topics and brokers, and reads them back.

use raudal::protocol::wire::*;

use super::{Connection, Partition};

/// A resource's type and name.
pub type Resource<'a> = (i8, &'a str);
/// An operation, a setting's name and a value. The value is ignored for a deletion.
pub type Change<'a> = (i8, &'a str, &'a str);

pub fn change_request((resource_type, name): Resource, changes: &[Change]) -> IncrementalAlterConfigsRequest {
    let change = |&(config_operation, name, value): &Change| ConfigChange {
        name: name.into(),
        config_operation,
        value: (config_operation != config_operation::DELETE).then(|| value.into()),
    };
    let configs = changes.iter().map(change).collect();
    let resources = vec![ResourceToChange {
        resource_type,
        resource_name: name.into(),
        configs,
    }];
    IncrementalAlterConfigsRequest {
        resources,
        validate_only: false,
    }
}

impl Connection {
    #[track_caller]
    pub fn change(&mut self, resource: Resource, changes: &[Change]) -> ErrorCode {
        self.call(&change_request(resource, changes)).responses[0].error_code
    }

    /// Describes one setting with its synonyms. Returns `None` if the resource has no such setting.
    #[track_caller]
    pub fn described(&mut self, (resource_type, name): Resource, key: &str) -> Option<DescribedConfig> {
        let configuration_keys = Some(vec![key.into()]);
        let resources = vec![ConfigResource {
            resource_type,
            resource_name: name.into(),
            configuration_keys,
        }];
        let request = DescribeConfigsRequest {
            resources,
            include_synonyms: true,
            ..Default::default()
        };
        let mut found = self.call(&request).results.remove(0);
        assert_eq!(found.error_code, ErrorCode::NONE);
        found.configs.pop()
    }

    #[track_caller]
    pub fn assert_setting(&mut self, resource: Resource, key: &str, value: &str, source: i8) {
        let found = self.described(resource, key).expect(key);
        assert_eq!(
            (found.value.as_deref(), found.config_source),
            (Some(value), source),
            "{key}"
        );
    }
}

impl Partition {
    /// Changes a setting of the partition's topic.
    #[track_caller]
    pub fn set(&mut self, name: &str, value: &str) {
        let topic = (resource_type::TOPIC, &*self.topic.name);
        assert_eq!(
            self.connection
                .change(topic, &[(config_operation::SET, name, value)]),
            ErrorCode::NONE
        );
    }
}
