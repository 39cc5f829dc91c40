// A group member, as harness/group.py describes it, with Kafka's Java client.

import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.CommitFailedException;
import org.apache.kafka.clients.consumer.ConsumerRebalanceListener;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.RebalanceInProgressException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

record Member(String name, KafkaConsumer<byte[], byte[]> consumer) implements ConsumerRebalanceListener {
    private static final Duration POLL = Duration.ofMillis(100);

    public static void main(String[] args) {
        var settings = new HashMap<String, Object>(Map.of(
                "client.id", args[0], "bootstrap.servers", args[1], "group.id", args[2], "auto.offset.reset", "earliest"));
        for (String setting : List.of(args).subList(4, args.length)) {
            String[] sides = setting.split("=", 2);
            settings.put(sides[0], sides[1]);
        }
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            new Member(args[0], consumer).run(args[3]);
        }
    }

    private void run(String topic) {
        if (topic.startsWith("^")) {
            consumer.subscribe(new SubscriptionPattern(topic), this);
        } else {
            consumer.subscribe(List.of(topic), this);
        }
        var endOfInput = CompletableFuture.runAsync(Member::drainInput);
        while (!endOfInput.isDone()) {
            var records = consumer.poll(POLL);
            for (var partition : records.partitions()) {
                records.records(partition).forEach(record -> report("read", record.offset(), List.of(partition)));
            }
            if (!records.isEmpty()) {
                commit(records.nextOffsets());
            }
        }
    }

    @Override
    public void onPartitionsAssigned(Collection<TopicPartition> added) {
        report("owns", consumer.groupMetadata().generationId(), consumer.assignment());
        added.forEach(partition -> report("resumed", consumer.position(partition), List.of(partition)));
    }

    @Override
    public void onPartitionsRevoked(Collection<TopicPartition> revoked) {
        report("revoked", consumer.groupMetadata().generationId(), revoked);
    }

    private void commit(Map<TopicPartition, OffsetAndMetadata> offsets) {
        try {
            consumer.commitSync(offsets);
            offsets.forEach((partition, next) -> report("committed", next.offset(), List.of(partition)));
        } catch (CommitFailedException | RebalanceInProgressException refusal) {
            System.err.println(name + " could not commit: " + refusal);
        }
    }

    private void report(String kind, long number, Collection<TopicPartition> partitions) {
        String words = partitions.stream().map(partition -> " " + partition).collect(Collectors.joining());
        // One write for each line, since members share the file.
        System.out.print(name + " " + kind + " " + number + words + "\n");
    }

    private static void drainInput() {
        try {
            System.in.transferTo(OutputStream.nullOutputStream());
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }
}
