// Creates the topic, and waits until the broker serves all of it.
package main

import (
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func create() {
	client := connect()
	defer client.Close()
	createTopic(client, kmsg.CreateTopicsRequestTopic{NumPartitions: int32(*partitions), ReplicationFactor: 1})
}

func createTopic(client *kgo.Client, wanted kmsg.CreateTopicsRequestTopic) {
	wanted.Topic = *topic
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = append(request.Topics, wanted)
	check(kerr.ErrorForCode(must(request.RequestWith(ctx, client)).Topics[0].ErrorCode))
	eventually(func() error { return served(client) })
}

// served asks for the end offset of each partition, because Metadata names a leader before it has opened its log.
func served(client *kgo.Client) error {
	ends := kmsg.ListOffsetsRequestTopic{Topic: *topic}
	for index := range int32(*partitions) {
		end := kmsg.NewListOffsetsRequestTopicPartition()
		end.Partition, end.Timestamp = index, -1
		ends.Partitions = append(ends.Partitions, end)
	}
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = append(request.Topics, ends)
	response, err := request.RequestWith(ctx, client)
	if err != nil {
		return err
	}
	if len(response.Topics) != 1 {
		return errors.New("ListOffsets left the topic out")
	}
	for _, end := range response.Topics[0].Partitions {
		if err := kerr.ErrorForCode(end.ErrorCode); err != nil {
			return fmt.Errorf("partition %d: %w", end.Partition, err)
		}
	}
	return nil
}
