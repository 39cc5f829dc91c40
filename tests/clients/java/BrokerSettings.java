// Prints src/config/file/kafka_settings.tsv: the name, type, default and range of each of Kafka's broker settings.

import java.util.TreeMap;
import java.util.regex.Pattern;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.server.config.AbstractKafkaConfig;

final class BrokerSettings {
    // Kafka prints a range as `[1,...]` or `[0,...,1]`.
    private static final Pattern RANGE = Pattern.compile("\\[(?:(-?\\d+),)?\\.\\.\\.(?:,(-?\\d+))?]");

    public static void main(String[] args) {
        for (var key : new TreeMap<>(AbstractKafkaConfig.CONFIG_DEF.configKeys()).values()) {
            String value = key.hasDefault() ? ConfigDef.convertToString(key.defaultValue, key.type) : null;
            if (key.type == ConfigDef.Type.CLASS && key.defaultValue instanceof Class<?> type) {
                value = type.getName();
            }
            System.out.println(String.join("\t", key.name, key.type.name(), String.valueOf(value), range(key)));
        }
    }

    private static String range(ConfigDef.ConfigKey key) {
        long max =
                switch (key.type) {
                    case SHORT -> Short.MAX_VALUE;
                    case INT -> Integer.MAX_VALUE;
                    case LONG, DOUBLE -> Long.MAX_VALUE;
                    default -> 0;
                };
        if (max == 0) {
            return "null\tnull";
        }
        var stated = RANGE.matcher(String.valueOf(key.validator));
        boolean isStated = stated.matches();
        String low = isStated && stated.group(1) != null ? stated.group(1) : Long.toString(-max - 1);
        String high = isStated && stated.group(2) != null ? stated.group(2) : Long.toString(max);
        return low + "\t" + high;
    }
}
