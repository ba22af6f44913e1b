const [platform, arch] = process.env.PRETEND.split('-');
Object.defineProperties(process, { platform: { value: platform }, arch: { value: arch } });
