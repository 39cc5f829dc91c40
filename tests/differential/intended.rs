//! The intended differences from Kafka. `docs/compatibility.md` shows this table.

use crate::reply::Difference;
use crate::world::Exchange;

pub struct Intended {
    pub apis: &'static str,
    pub case: &'static str,
    /// Descriptions of what Kafka does and what a node does, for the documentation.
    answers: [&'static str; 2],
    /// The patterns that recognise this difference. Each has a substring of the request, of the path in the response,
    /// of Kafka's value there, and of ours.
    signs: &'static [[&'static str; 4]],
}

pub const INTENDED: &[Intended] = &[
    Intended {
        apis: "ApiVersions",
        case: "APIs, versions and feature levels that Raudal lacks",
        answers: ["Listed", "Not listed"],
        signs: &[
            ["", ".api_keys[", "", "missing"],
            ["", ".api_keys[24].max_version", "5", "3"],
            ["", "_features[", "", "missing"],
            ["", ".version].min_version", "0", ""],
        ],
    },
    Intended {
        apis: "ApiVersions",
        case: "Supported features in version 3",
        answers: ["Left out, since their levels start at 0", "Listed"],
        signs: &[["", ".supported_features[", "missing", ""]],
    },
    Intended {
        apis: "CreateTopics",
        case: "The source of a `min.insync.replicas` that nobody set",
        answers: ["The cluster's dynamic default", "The default"],
        signs: &[["", ".configs[min.insync.replicas].config_source", "3", "5"]],
    },
    Intended {
        apis: "DescribeTopicPartitions",
        case: "An empty topic name",
        answers: [
            "`UNKNOWN_SERVER_ERROR` for every topic",
            "`INVALID_TOPIC_EXCEPTION` for that one",
        ],
        signs: &[["name: \"\"", "error_code", "UNKNOWN_SERVER_ERROR", ""]],
    },
    Intended {
        apis: "AlterConfigs",
        case: "A resource that is named twice",
        answers: ["May close the connection", "`INVALID_REQUEST`"],
        signs: &[["", "", "closed", "INVALID_REQUEST"]],
    },
    Intended {
        apis: "DescribeConfigs",
        case: "The synonyms of a `retention.ms` that nobody set",
        answers: ["None", "`log.retention.ms`"],
        signs: &[["", ".synonyms[log.retention.ms]", "missing", "source:5"]],
    },
    Intended {
        apis: "Produce",
        case: "Versions 0 to 2",
        answers: ["Closes the connection", "`UNSUPPORTED_VERSION`"],
        signs: &[["", "", "closed", "UNSUPPORTED_VERSION"]],
    },
    Intended {
        apis: "Produce",
        case: "A batch that cannot be decoded",
        answers: [
            "`UNKNOWN_SERVER_ERROR`",
            "`INVALID_RECORD`, or `UNSUPPORTED_COMPRESSION_TYPE` for an unknown codec",
        ],
        signs: &[
            ["", "error_code", "UNKNOWN_SERVER_ERROR", "INVALID_RECORD"],
            [
                "attributes: 7,",
                "error_code",
                "UNKNOWN_SERVER_ERROR",
                "UNSUPPORTED_COMPRESSION_TYPE",
            ],
        ],
    },
    Intended {
        apis: "Produce",
        case: "The append time of a repeated batch, in a topic with `CreateTime`",
        answers: ["The batch's own timestamp", "-1, as in the first reply"],
        signs: &[["", ".log_append_time_ms", "", "-1"]],
    },
    Intended {
        apis: "Produce",
        case: "A transactional batch without a transactional id",
        answers: ["`TRANSACTIONAL_ID_AUTHORIZATION_FAILED`", "`INVALID_TXN_STATE`"],
        signs: &[[
            "transactional_id: None",
            "",
            "TRANSACTIONAL_ID_AUTHORIZATION_FAILED",
            "INVALID_TXN_STATE",
        ]],
    },
    Intended {
        apis: "Fetch",
        case: "A replica id of 0 or more",
        answers: ["Taken for a follower's, and refused", "Served as a consumer's"],
        signs: &[
            [
                "replica_id: BrokerId(0)",
                "error_code",
                "NOT_LEADER_OR_FOLLOWER",
                "",
            ],
            [
                "replica_id: BrokerId(0)",
                "error_code",
                "UNKNOWN_LEADER_EPOCH",
                "",
            ],
        ],
    },
    Intended {
        apis: "AlterPartitionReassignments",
        case: "`allow_replication_factor_change` in the reply to a request with no topics",
        answers: ["True", "As in the request"],
        signs: &[["topics: []", ".allow_replication_factor_change", "true", "false"]],
    },
    Intended {
        apis: "OffsetFetch",
        case: "A member epoch without a member id",
        answers: ["`UNKNOWN_SERVER_ERROR`", "`UNKNOWN_MEMBER_ID`"],
        signs: &[[
            "member_id: None, member_epoch: 0",
            "error_code",
            "UNKNOWN_SERVER_ERROR",
            "UNKNOWN_MEMBER_ID",
        ]],
    },
    Intended {
        apis: "ConsumerGroupDescribe",
        case: "A member that had named an assignor joins again without one",
        answers: ["It keeps that assignor", "It gets the default"],
        signs: &[["", ".assignor_name", "range", "uniform"]],
    },
    Intended {
        apis: "InitProducerId",
        case: "An epoch that is not the producer's, while a transaction is open",
        answers: ["May abort it, and give a new epoch", "`PRODUCER_FENCED`"],
        signs: &[["transactional_id: Some", "error_code", "NONE", "PRODUCER_FENCED"]],
    },
    Intended {
        apis: "DeleteGroups",
        case: "A group whose first join was refused",
        answers: ["It exists", "`GROUP_ID_NOT_FOUND`"],
        signs: &[["-refused", "error_code", "NONE", "GROUP_ID_NOT_FOUND"]],
    },
    Intended {
        apis: "ConsumerGroupHeartbeat",
        case: "A member sends its rebalance timeout, or partitions that are not its assignment",
        answers: [
            "No assignment, unless it sends everything",
            "Its assignment again",
        ],
        signs: &[["", ".assignment", "null", "topic_partitions"]],
    },
    Intended {
        apis: "ConsumerGroupHeartbeat",
        case: "A member drops a topic while it still has other partitions to give up",
        answers: [
            "It loses the topic at once",
            "It loses it once it has given those up",
        ],
        signs: &[[
            "subscribed_topic_names: Some",
            ".assignment.topic_partitions[",
            "missing",
            "partitions",
        ]],
    },
    Intended {
        apis: "ConsumerGroupHeartbeat",
        case: "A live static member joins again under its own member id",
        answers: ["`UNRELEASED_INSTANCE_ID`", "Accepted"],
        signs: &[["member_epoch: 0", "error_code", "UNRELEASED_INSTANCE_ID", "NONE"]],
    },
    Intended {
        apis: "CreateAcls, DescribeAcls, DeleteAcls",
        case: "A type, operation or permission that is unknown or does not fit",
        answers: [
            "Closes the connection, fails with `UNKNOWN_SERVER_ERROR`, or matches nothing",
            "`INVALID_REQUEST`",
        ],
        signs: &[
            ["", "", "closed", "INVALID_REQUEST"],
            ["", "error_code", "UNKNOWN_SERVER_ERROR", "INVALID_REQUEST"],
            [": 99,", "error_code", "NONE", "INVALID_REQUEST"],
        ],
    },
    Intended {
        apis: "AlterClientQuotas",
        case: "Removing a quota whose name is unknown, or an entity with two users",
        answers: ["Accepted", "`INVALID_REQUEST`"],
        signs: &[
            [
                "\"no_such_rate\", value: 1000000.0, remove: true",
                "error_code",
                "NONE",
                "INVALID_REQUEST",
            ],
            [
                "}, EntityPart { entity_type: \"user\"",
                "error_code",
                "NONE",
                "INVALID_REQUEST",
            ],
        ],
    },
];

impl Intended {
    pub fn covers(&self, exchange: &Exchange, difference: &Difference) -> bool {
        let found = [
            &exchange.request,
            &difference.path,
            &difference.kafka,
            &difference.ours,
        ];
        let shows = |sign: &[&str; 4]| found.iter().zip(sign).all(|(text, piece)| text.contains(piece));
        self.apis.split(", ").any(|api| api == exchange.api) && self.signs.iter().any(shows)
    }
}

#[test]
fn the_docs_list_exactly_these_differences() {
    let row = |it: &Intended| {
        [it.apis, it.case, it.answers[0], it.answers[1]]
            .map(String::from)
            .into()
    };
    let heading = ["API", "Case", "Kafka", "Raudal"];
    crate::tables::check_table(
        "compatibility.md",
        "differences",
        &heading,
        INTENDED.iter().map(row),
    );
}
