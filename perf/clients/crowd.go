// Writes and reads a topic that starts with all of its partitions on one broker, and counts the errors that reach the application.
package main

import (
	"encoding/binary"
	"log"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	crowdedBroker   = 1
	recordsPerWrite = 64
	catchUpTimeout  = 30 * time.Second
)

type crowd struct {
	errors, written, read atomic.Int64
	isDone                atomic.Bool
}

func crowded() {
	producer := connect(
		kgo.DefaultProduceTopic(*topic),
		kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.ProducerBatchCompression(kgo.NoCompression()),
		kgo.ProducerLinger(0),
	)
	defer producer.Close()
	createCrowded(producer)
	consumer := connect(kgo.ConsumeTopics(*topic), kgo.ConsumerGroup(*topic))
	defer consumer.Close()

	var c crowd
	go c.consume(consumer)
	var writers sync.WaitGroup
	longestWaits := make([]time.Duration, *partitions)
	for partition := range longestWaits {
		writers.Go(func() { longestWaits[partition] = c.produce(producer, int32(partition)) })
	}
	report(figures{})
	c.isDone.Store(true)
	writers.Wait()
	for deadline := time.Now().Add(catchUpTimeout); c.read.Load() < c.written.Load(); time.Sleep(retryPause) {
		if time.Now().After(deadline) {
			log.Fatalf("the group read %d of %d records", c.read.Load(), c.written.Load())
		}
	}
	report(figures{"client_errors": float64(c.errors.Load()), "longest_wait_ms": slices.Max(longestWaits).Seconds() * 1e3})
}

// createCrowded has the broker compress the batches, so that a client on the same cores can keep a shard busy.
func createCrowded(client *kgo.Client) {
	wanted := kmsg.CreateTopicsRequestTopic{
		NumPartitions:     -1,
		ReplicationFactor: -1,
		Configs:           []kmsg.CreateTopicsRequestTopicConfig{{Name: "compression.type", Value: new("gzip")}},
	}
	for partition := range int32(*partitions) {
		assignment := kmsg.CreateTopicsRequestTopicReplicaAssignment{Partition: partition, Replicas: []int32{crowdedBroker}}
		wanted.ReplicaAssignment = append(wanted.ReplicaAssignment, assignment)
	}
	createTopic(client, wanted)
}

// produce writes records that start with their own offset, and returns the longest wait for an acknowledgement.
func (c *crowd) produce(client *kgo.Client, partition int32) (longestWait time.Duration) {
	text := make([]byte, recordsPerWrite*recordBytes)
	for index := range text {
		text[index] = "ab"[rand.IntN(2)]
	}
	for offset := uint64(0); !c.isDone.Load(); {
		var records []*kgo.Record
		for value := range slices.Chunk(text, recordBytes) {
			binary.BigEndian.PutUint64(value, offset)
			offset++
			records = append(records, &kgo.Record{Partition: partition, Value: value})
		}
		began := time.Now()
		for _, result := range client.ProduceSync(ctx, records...) {
			if result.Err != nil {
				c.errors.Add(1)
			} else {
				c.written.Add(1)
			}
		}
		longestWait = max(longestWait, time.Since(began))
	}
	return longestWait
}

// consume also counts a record as an error if it is missing, repeated or out of order.
func (c *crowd) consume(client *kgo.Client) {
	next := make([]uint64, *partitions)
	for fetches := client.PollFetches(ctx); !fetches.IsClientClosed(); fetches = client.PollFetches(ctx) {
		c.errors.Add(int64(len(fetches.Errors())))
		fetches.EachRecord(func(record *kgo.Record) {
			number := binary.BigEndian.Uint64(record.Value)
			if number != next[record.Partition] {
				c.errors.Add(1)
			}
			next[record.Partition] = number + 1
			c.read.Add(1)
		})
	}
}
