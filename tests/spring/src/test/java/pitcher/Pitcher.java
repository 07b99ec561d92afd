package pitcher;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;

import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.List;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

/** The real binary, with a table to relay and a gateway that rejects the text "wrong". */
final class Pitcher implements AutoCloseable {
    /** The lease and the time-out are long so that a busy machine outlasts neither. */
    private static final String CONFIG = """
            repository = { url = "%1$s", lease = "2m" }
            gateways.main = { url = "http://127.0.0.1:%2$d/send", timeout = "2m" }

            [jobs.nightly]
            steps = [
              { name = "export", command = ["echo", "내보냄"] },
              { name = "upload", command = ["sh", "-c", "! cat fault"] },
            ]

            [jobs.pitch]
            gateway = "main"
            source = { url = "%1$s", table = "outbox" }
            """;

    volatile Runnable beforeEachReply = () -> {};
    private final String binary = Database.setting("PITCHER_BIN");
    private final HttpServer gateway = HttpServer.create(new InetSocketAddress("127.0.0.1", 0), 0);
    private final Database database;
    private final Path folder;
    private int lastRow;

    Pitcher(Database database, Path folder) throws IOException {
        this.database = database;
        this.folder = folder;
        database.sql.execute("CREATE TABLE outbox (id INT PRIMARY KEY, body VARCHAR(100))");
        Files.writeString(config(), CONFIG.formatted(database.url(), gateway.getAddress().getPort()));
        gateway.createContext("/send", exchange -> {
            String row = new String(exchange.getRequestBody().readAllBytes(), UTF_8);
            beforeEachReply.run();
            exchange.sendResponseHeaders(row.contains("wrong") ? 400 : 200, -1);
            exchange.close();
        });
        gateway.start();
    }

    /** Appends to the config, which ends within `[jobs.pitch]`. */
    void configure(String toml) throws IOException {
        Files.writeString(config(), toml, StandardOpenOption.APPEND);
    }

    void enqueue(String... texts) {
        for (String text : texts) {
            database.sql.update("INSERT INTO outbox VALUES (?, ?)", ++lastRow, text);
        }
    }

    /** Runs `nightly` so that its second step prints `output` and fails. */
    void failNightly(String output, String... parameters) throws Exception {
        Path fault = Files.writeString(folder.resolve("fault"), output);
        run(1, "run-job nightly", parameters);
        Files.delete(fault);
    }

    /** Asserts the exit code and returns the standard output. `command` is split at its spaces. */
    String run(int exitCode, String command, String... more) throws Exception {
        var line = new ArrayList<>(List.of(binary, "--config", config().toString()));
        line.addAll(List.of(command.split(" ")));
        line.addAll(List.of(more));
        Path out = folder.resolve("out");
        Path log = folder.resolve("log");
        Process process = new ProcessBuilder(line).redirectOutput(out.toFile()).redirectError(log.toFile()).start();
        try {
            assertEquals(exitCode, process.waitFor(), command + "\n" + Files.readString(log));
        } finally {
            process.destroyForcibly();
        }
        return Files.readString(out);
    }

    JsonNode json(String command) throws Exception {
        return JsonMapper.shared().readTree(run(0, command, "--json"));
    }

    @Override
    public void close() {
        gateway.stop(0);
    }

    private Path config() {
        return folder.resolve("pitcher.toml");
    }
}
