// Runs the commands of harness/guests.py with Kafka's Java client and tools.

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.KafkaException;
import org.apache.kafka.common.Metric;
import org.apache.kafka.common.MetricName;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.AuthenticationException;
import org.apache.kafka.common.errors.AuthorizationException;
import org.apache.kafka.common.protocol.Errors;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;
import org.apache.kafka.common.utils.internals.Exit;

record Guest(Properties settings, String topic) {
    private static final Duration DEADLINE = Duration.ofSeconds(60);

    public static void main(String[] args) throws IOException, InterruptedException, ReflectiveOperationException {
        // A tool that succeeds must leave this process running.
        Exit.setExitProcedure((status, message) -> {
            if (status != 0) {
                Runtime.getRuntime().halt(status);
            }
        });
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            String[] words = line.split(" ");
            if (words[0].equals("tool")) {
                Object arguments = Arrays.copyOfRange(words, 2, words.length);
                Class.forName(words[1]).getMethod("main", String[].class).invoke(null, arguments);
            } else {
                visit(words);
            }
            System.out.println("done");
        }
    }

    private static void visit(String[] words) throws IOException, InterruptedException {
        var guest = new Guest(new Properties(), words[2]);
        try (var file = Files.newBufferedReader(Path.of(words[1]))) {
            guest.settings.load(file);
        }
        // The Java client gets tokens only from the URLs that this system property lists.
        String tokenUrl = guest.settings.getProperty("sasl.oauthbearer.token.endpoint.url", "");
        System.setProperty("org.apache.kafka.sasl.oauthbearer.allowed.urls", tokenUrl);
        try {
            switch (words[0]) {
                case "send" -> guest.send(List.of(words).subList(3, words.length));
                case "receive" -> guest.receive(Integer.parseInt(words[3]));
                default -> throw new IllegalArgumentException("unknown command: " + words[0]);
            }
        } catch (ExecutionException | KafkaException failure) {
            System.out.println("refused " + refusalIn(failure));
        }
    }

    private static String refusalIn(Exception failure) {
        for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
            if (cause instanceof AuthorizationException) {
                return Errors.forException(cause).name();
            } else if (cause instanceof AuthenticationException) {
                return cause.getClass().getSimpleName();
            }
        }
        throw new IllegalStateException(failure);
    }

    private void send(List<String> values) throws ExecutionException, InterruptedException {
        try (var producer = openProducer()) {
            if (isTransactional()) {
                producer.initTransactions();
                producer.beginTransaction();
            }
            for (String value : values) {
                producer.send(new ProducerRecord<>(topic, 0, null, value)).get();
            }
            if (isTransactional()) {
                producer.commitTransaction();
            }
            printThrottle(producer.metrics(), "produce-throttle-time-max");
        }
    }

    private void receive(int count) {
        settings.putAll(Map.of("auto.offset.reset", "earliest", "enable.auto.commit", "false"));
        settings.putAll(Map.of("isolation.level", "read_committed", "fetch.max.wait.ms", "10"));
        try (var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(topic));
            var offsets = new HashMap<TopicPartition, OffsetAndMetadata>();
            for (int read = 0; read < count; ) {
                var records = consumer.poll(DEADLINE);
                if (records.nextOffsets().isEmpty()) {
                    throw new IllegalStateException("read only " + read + " of " + count + " records");
                }
                records.forEach(record -> System.out.println("value " + record.value()));
                offsets.putAll(records.nextOffsets());
                read += records.count();
            }
            printThrottle(consumer.metrics(), "fetch-throttle-time-max");
            if (!isTransactional()) {
                consumer.commitSync(offsets);
                return;
            }
            try (var producer = openProducer()) {
                producer.initTransactions();
                producer.beginTransaction();
                producer.sendOffsetsToTransaction(offsets, consumer.groupMetadata());
                producer.commitTransaction();
            }
        }
    }

    private boolean isTransactional() {
        return settings.containsKey("transactional.id");
    }

    private KafkaProducer<String, String> openProducer() {
        return new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
    }

    private static void printThrottle(Map<MetricName, ? extends Metric> metrics, String name) {
        metrics.forEach((key, metric) -> {
            if (key.name().equals(name)) {
                System.out.println("throttled " + ((Double) metric.metricValue()).longValue());
            }
        });
    }
}
