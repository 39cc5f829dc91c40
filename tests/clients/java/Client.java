// Runs the commands of harness/programs.py with Kafka's Java client.

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.StringJoiner;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.stream.IntStream;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

record Client(String bootstrap, String topic) {
    private static final BufferedReader INPUT =
            new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    private static final Duration DEADLINE = Duration.ofSeconds(60);

    public static void main(String[] args) throws IOException, ExecutionException, InterruptedException {
        for (String line = INPUT.readLine(); line != null; line = INPUT.readLine()) {
            String[] words = line.split(" ");
            var client = new Client(words[1], words[2]);
            switch (words[0]) {
                case "create" -> client.create(Integer.parseInt(words[3]));
                case "produce" -> client.produce(words[3], Integer.parseInt(words[4]));
                case "consume" -> client.consume(Integer.parseInt(words[3]), Integer.parseInt(words[4]));
                case "lookup" -> client.lookUp(Integer.parseInt(words[3]), Long.parseLong(words[4]));
                default -> throw new IllegalArgumentException("unknown command: " + line);
            }
            System.out.println("done");
        }
    }

    private void create(int partitionCount) throws ExecutionException, InterruptedException {
        try (var admin = Admin.create(Map.of("bootstrap.servers", bootstrap))) {
            admin.createTopics(List.of(new NewTopic(topic, Optional.of(partitionCount), Optional.empty()))).all().get();
        }
    }

    private void produce(String codec, int count) throws IOException, ExecutionException, InterruptedException {
        var records = new ArrayList<ProducerRecord<byte[], byte[]>>();
        while (records.size() < count) {
            records.add(parseRecord(INPUT.readLine()));
        }
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "compression.type", codec);
        try (var producer = new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer())) {
            for (Future<?> acknowledgement : records.stream().map(producer::send).toList()) {
                acknowledgement.get();
            }
        }
    }

    private void consume(int partitionCount, int count) {
        try (var consumer = openConsumer()) {
            var partitions = partitions(partitionCount);
            consumer.assign(partitions);
            partitions.forEach(partition -> consumer.seek(partition, 0));
            for (int read = 0; read < count; ) {
                var records = consumer.poll(DEADLINE);
                if (records.isEmpty()) {
                    throw new IllegalStateException("read only " + read + " of " + count + " records");
                }
                records.forEach(record -> System.out.println(formatRecord(record)));
                read += records.count();
            }
        }
    }

    private void lookUp(int partitionCount, long timestampMs) {
        var queries = new HashMap<TopicPartition, Long>();
        partitions(partitionCount).forEach(partition -> queries.put(partition, timestampMs));
        try (var consumer = openConsumer()) {
            consumer.offsetsForTimes(queries).forEach((partition, found) ->
                    System.out.println(partition.partition() + " " + (found == null ? -1 : found.offset())));
        }
    }

    private KafkaConsumer<byte[], byte[]> openConsumer() {
        Map<String, Object> settings = Map.of("bootstrap.servers", bootstrap, "enable.auto.commit", false);
        return new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    private List<TopicPartition> partitions(int count) {
        return IntStream.range(0, count).mapToObj(partition -> new TopicPartition(topic, partition)).toList();
    }

    private ProducerRecord<byte[], byte[]> parseRecord(String line) {
        String[] words = line.split(" ", -1);
        var record = new ProducerRecord<>(topic, null, Long.valueOf(words[0]), fromHex(words[1]), fromHex(words[2]));
        for (int i = 3; i < words.length; i += 2) {
            record.headers().add(words[i], fromHex(words[i + 1]));
        }
        return record;
    }

    private static String formatRecord(ConsumerRecord<byte[], byte[]> record) {
        var line = new StringJoiner(" ");
        line.add(record.partition() + " " + record.offset() + " " + record.timestamp());
        line.add(toHex(record.key())).add(toHex(record.value()));
        record.headers().forEach(header -> line.add(header.key()).add(toHex(header.value())));
        return line.toString();
    }

    private static byte[] fromHex(String word) {
        return word.equals("-") ? null : HexFormat.of().parseHex(word);
    }

    private static String toHex(byte[] bytes) {
        return bytes == null ? "-" : HexFormat.of().formatHex(bytes);
    }
}
