// Writes to a replicated partition while the harness kills its leader, and reports the longest pause.
package main

import (
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	nodes       = 3
	nodeIDs     = 1000 // A Raudal broker id modulo this number is its node id.
	writePause  = 10 * time.Millisecond
	recordBytes = 1000
	// The kill must not fall at the same point of the brokers' heartbeat period each time.
	mostJitter = 2 * time.Second
)

type writer struct {
	client       *kgo.Client
	acknowledged int64
	last         time.Time
	longestPause time.Duration
}

func failover() {
	// By default the client waits up to five seconds before it looks for the new leader, which would hide the failover time.
	client := connect(
		kgo.DefaultProduceTopic(*topic),
		kgo.ProducerLinger(0),
		kgo.MetadataMinAge(retryPause),
		kgo.RetryBackoffFn(func(int) time.Duration { return retryPause }),
	)
	defer client.Close()
	controller := findController(client)
	victim := controller
	if !*killController {
		victim = controller%nodes + 1
	}
	createLedBy(client, victim)
	w := &writer{client: client}
	w.write()
	for end := time.Now().Add(*warmup + rand.N(mostJitter)); time.Now().Before(end); {
		w.write()
	}
	if leader := must(inSyncLeader(client)); leader != victim || findController(client) != controller {
		log.Fatal("the leader or the controller moved before the kill")
	}
	w.write()
	w.longestPause = 0

	killed := make(chan struct{})
	go func() {
		report(figures{"node": float64(victim)})
		close(killed)
	}()
	for isDead := false; !isDead; w.write() {
		select {
		case <-killed:
			isDead = true
		default:
		}
	}
	report(figures{"resume_s": w.longestPause.Seconds()})
}

func (w *writer) write() {
	time.Sleep(writePause)
	record := must(w.client.ProduceSync(ctx, kgo.SliceRecord(make([]byte, recordBytes))).First())
	if record.Offset != w.acknowledged {
		log.Fatalf("record %d was acknowledged at offset %d", w.acknowledged, record.Offset)
	}
	w.acknowledged++
	w.longestPause, w.last = max(w.longestPause, time.Since(w.last)), time.Now()
}

// findController returns the active controller. It cannot use Metadata, in which Kafka names a random broker.
func findController(client *kgo.Client) (node int32) {
	request := kmsg.NewPtrDescribeQuorumRequest()
	request.Topics = []kmsg.DescribeQuorumRequestTopic{
		{Topic: "__cluster_metadata", Partitions: make([]kmsg.DescribeQuorumRequestTopicPartition, 1)},
	}
	eventually(func() error {
		response, err := request.RequestWith(ctx, client)
		if err != nil {
			return err
		}
		if err := kerr.ErrorForCode(response.ErrorCode); err != nil {
			return err
		}
		quorum := response.Topics[0].Partitions[0]
		node = quorum.LeaderID % nodeIDs
		return kerr.ErrorForCode(quorum.ErrorCode)
	})
	return node
}

func createLedBy(client *kgo.Client, leader int32) {
	replicas := []int32{leader, leader%nodes + 1, (leader+1)%nodes + 1}
	createTopic(client, kmsg.CreateTopicsRequestTopic{
		NumPartitions:     -1,
		ReplicationFactor: -1,
		ReplicaAssignment: []kmsg.CreateTopicsRequestTopicReplicaAssignment{{Replicas: replicas}},
		Configs:           []kmsg.CreateTopicsRequestTopicConfig{{Name: "min.insync.replicas", Value: new("2")}},
	})
	eventually(func() error {
		_, err := inSyncLeader(client)
		return err
	})
}

// inSync fails at once unless the topic has a copy on every node, since fewer copies would cost less.
func inSync() {
	client := connect()
	defer client.Close()
	must(inSyncLeader(client))
}

// inSyncLeader returns the first partition's leader, and fails unless every replica of every partition is in sync.
func inSyncLeader(client *kgo.Client) (int32, error) {
	request := kmsg.NewPtrMetadataRequest()
	request.Topics = []kmsg.MetadataRequestTopic{{Topic: topic}}
	described := must(request.RequestWith(ctx, client)).Topics[0]
	if len(described.Partitions) == 0 {
		return 0, errors.New("the topic has no partition")
	}
	for _, partition := range described.Partitions {
		if len(partition.ISR) != nodes {
			return 0, fmt.Errorf("only %v are in sync for partition %d", partition.ISR, partition.Partition)
		}
	}
	return described.Partitions[0].Leader % nodeIDs, nil
}
