package pitcher;

import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import org.springframework.batch.core.job.parameters.JobParameters;

/** The jar of Spring Batch 5. The classes used here moved to other packages in 6, so 6 does not hide them. */
final class SpringFive implements AutoCloseable {
    private final URLClassLoader jar;

    SpringFive() throws IOException {
        jar = new URLClassLoader(new URL[] {Path.of("target/spring-batch-5.jar").toUri().toURL()});
    }

    void createTables(Database database) {
        database.run(jar.findResource(database.springScript()));
    }

    String key(JobParameters parameters) throws ReflectiveOperationException {
        var parameter = load("JobParameter").getConstructor(Object.class, Class.class, boolean.class);
        var byName = new HashMap<String, Object>();
        for (var one : parameters) {
            byName.put(one.name(), parameter.newInstance(one.value(), one.type(), one.identifying()));
        }
        Object converted = load("JobParameters").getConstructor(Map.class).newInstance(byName);
        Object generator = load("DefaultJobKeyGenerator").getConstructor().newInstance();
        var generateKey = generator.getClass().getMethod("generateKey", converted.getClass());
        return (String) generateKey.invoke(generator, converted);
    }

    @Override
    public void close() throws IOException {
        jar.close();
    }

    private Class<?> load(String name) throws ClassNotFoundException {
        return jar.loadClass("org.springframework.batch.core." + name);
    }
}
