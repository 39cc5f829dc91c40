// A Kafka Streams application that counts the values of the topic `words` by the minute, exactly once.
// Run as `WindowCounts BOOTSTRAP [KEY=VALUE]...`, it writes each new count to `counts`, with the key WORD@WINDOW_START.

import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.KeyValue;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TimeWindows;

final class WindowCounts {
    public static void main(String[] args) {
        var settings = new Properties();
        settings.put("bootstrap.servers", args[0]);
        settings.put("application.id", "counter");
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        // With a cache, Streams would not emit every intermediate count.
        settings.put("statestore.cache.max.bytes", 0);
        for (int index = 1; index < args.length; index++) {
            String[] setting = args[index].split("=", 2);
            settings.put(setting[0], setting[1]);
        }

        var builder = new StreamsBuilder();
        builder.<String, String>stream("words")
                .groupBy((key, word) -> word)
                .windowedBy(TimeWindows.ofSizeAndGrace(Duration.ofMinutes(1), Duration.ofHours(1)))
                .count(Materialized.as("totals"))
                .toStream()
                .map((word, count) -> KeyValue.pair(word.key() + "@" + word.window().start(), count.toString()))
                .to("counts");

        var streams = new KafkaStreams(builder.build(), settings);
        streams.setStateListener((state, previous) -> {
            if (state == KafkaStreams.State.ERROR) {
                Runtime.getRuntime().halt(1);
            }
        });
        streams.start();
    }
}
