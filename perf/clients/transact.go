// Commits small transactions in a closed loop, and reads every record back.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

const (
	recordsPerPartition = 2
	valueBytes          = 100
	longestReadBack     = 30 * time.Second
)

// A transactor writes to every partition in each transaction. Its id is the key of its records.
type transactor struct {
	id        string
	client    *kgo.Client
	committed int
}

func transact() {
	transactors := make([]*transactor, *clients)
	for index := range transactors {
		id := fmt.Sprintf("%s-%d", *topic, index)
		client := connect(kgo.TransactionalID(id), kgo.DefaultProduceTopic(*topic),
			kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchCompression(kgo.NoCompression()))
		defer client.Close()
		transactors[index] = &transactor{id: id, client: client}
	}
	// The first transaction also connects and fetches a producer id, so it runs before the warm-up, which may be short.
	together(transactors, func(one *transactor) { check(one.commitNext()) })
	measureCommits(transactors)
	readCommitted(transactors)
}

func (t *transactor) commitNext() error {
	if err := t.client.BeginTransaction(); err != nil {
		return err
	}
	var records []*kgo.Record
	for partition := range int32(*partitions) {
		for index := range recordsPerPartition {
			value := numbered(t.committed*recordsPerPartition + index)
			records = append(records, &kgo.Record{Partition: partition, Key: []byte(t.id), Value: value})
		}
	}
	if err := t.client.ProduceSync(ctx, records...).FirstErr(); err != nil {
		return err
	}
	t.committed++
	return t.client.EndTransaction(ctx, kgo.TryCommit)
}

func numbered(number int) []byte {
	return fmt.Appendf(nil, "%0*d", valueBytes, number)
}

// readCommitted checks that each partition has every transactor's records in order, with no gap or repeat.
func readCommitted(transactors []*transactor) {
	type stream struct {
		id        string
		partition int32
	}
	wanted, read, missing := map[string]int{}, map[stream]int{}, 0
	for _, one := range transactors {
		wanted[one.id] = one.committed * recordsPerPartition
		missing += wanted[one.id] * *partitions
	}
	client := connect(kgo.ConsumeTopics(*topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	defer client.Close()
	limited, cancel := context.WithTimeout(ctx, longestReadBack)
	defer cancel()
	for missing > 0 {
		fetches := client.PollFetches(limited)
		if err := fetches.Err(); err != nil {
			log.Fatalf("%d committed records were not read back: %v", missing, err)
		}
		for record := range fetches.RecordsAll() {
			from := stream{string(record.Key), record.Partition}
			if read[from] == wanted[from.id] || !bytes.Equal(record.Value, numbered(read[from])) {
				log.Fatalf("after %d of the %d records of %v, offset %d holds %q",
					read[from], wanted[from.id], from, record.Offset, record.Value)
			}
			read[from]++
			missing--
		}
	}
}
