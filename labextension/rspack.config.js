// By default a module's id is a hash of its name, and the entry's name holds the absolute path of this folder.
module.exports = { optimization: { moduleIds: 'natural', chunkIds: 'natural' } };
